"""Attention along edges. `functions` is public, `fast_path` is its shortcut, `operators` calls C,
and `unfused` has the derivatives that the kernels lack."""
