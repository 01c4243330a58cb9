"""PyG's layers as fused operations. Importing this package imports PyG.

`patching` replaces each layer's `forward`. For a call, `refusals` says whether it can be fused. If
so, `graphs` gives its `Edges`, and an adapter in `aggregating`, `normalizing` or `attending`
computes the result. Otherwise PyG's own `forward` does.
"""
