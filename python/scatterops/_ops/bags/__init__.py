"""Embedding bags: `functions` has the public function, and `operators` its operators and their
derivatives."""
