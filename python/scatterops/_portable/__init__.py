"""The portable form: each operator again, made of ATen operators alone. See docs/deployment.md.

A module has the name of its family in `_ops`, and its functions take the arguments of that family's
operators. Autograd gives their derivatives. They must survive tracing and export, and so:

- No branch or loop depends on a size or a value. Under `torch.jit.trace` a size is a 0-d tensor,
  and Python's `int`, `len`, `min` and `max` would freeze it.
- They use only what both ONNX exporters and onnxruntime have. That rules out
  `searchsorted`, `unique`, a stable sort, `include_self=False`, and `where` of booleans.
- `core` and `statistics` also serve scripted drop-ins, so TorchScript must be able to compile them.

Where a few lines of PyTorch are all that eager code needs too, `_ops` uses the helpers here.
"""
