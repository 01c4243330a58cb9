"""Reductions by group. `functions` is public, `operators` calls C, and `other_types` serves the
dtypes that the kernels cannot reduce."""
