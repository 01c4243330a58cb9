"""Attention along edges. `functions` is public, `operators` calls C, and `unfused` has the
derivatives that the kernels lack."""
