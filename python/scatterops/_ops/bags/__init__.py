"""Embedding bags: `functions` has the public function, and `operators` its operators and their
derivatives. `sparse` makes sparse gradients, from the distinct ids that `distinct` finds."""
