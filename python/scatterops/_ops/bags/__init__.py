"""Embedding bags: `functions` has the public function, `fast_path` its shortcut, and `operators`
its operators and their derivatives. `sparse` makes sparse gradients, from the distinct ids that
`distinct` finds."""
