"""`torch.nn.Embedding` and `EmbeddingBag` on our kernels.

Each is a subclass that replaces only `forward`, so it has the same arguments and `state_dict`. An
id of -1 is padding too.
"""

import torch
from torch import Tensor

from scatterops import Groups, embedding_bag, gather, scatter_

__all__ = ["Embedding", "EmbeddingBag"]

_NORM_EPS = 1e-7  # as in torch.nn


class Embedding(torch.nn.Embedding):
    """Looks up rows. With `sparse=True`, the gradient has each of the batch's rows once."""

    def forward(self, input: Tensor) -> Tensor:
        table, ids, sparse_grad = _prepared(self, input)
        rows = gather(table, ids, sparse_grad=sparse_grad)
        if self.padding_idx is None:
            return rows
        # The padding row gets no gradient, but it need not be zeros.
        is_padding = (input == self.padding_idx)[..., None]
        return torch.where(is_padding, self.weight.detach()[self.padding_idx], rows)


class EmbeddingBag(torch.nn.EmbeddingBag):
    """Looks up rows and reduces each bag of them. Every mode takes `sparse=True` and
    `per_sample_weights`."""

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        table, ids, sparse_grad = _prepared(self, input)
        return embedding_bag(
            table,
            ids,
            offsets,
            self.mode,
            weight=per_sample_weights,
            sparse_grad=sparse_grad,
            include_last_offset=self.include_last_offset,
        )


def _prepared(module: Embedding | EmbeddingBag, ids: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Applies the options that both modules have. Returns the table and the ids to look up, and
    whether that lookup has a sparse gradient."""
    table = module.weight
    if module.max_norm is not None:
        _limit_norms(table.detach(), ids, module.max_norm, module.norm_type)
    if module.padding_idx is not None:
        ids = torch.where(ids == module.padding_idx, -1, ids.long())
    if not module.scale_grad_by_freq:
        return table, ids, module.sparse

    entries = ids.flatten().long()
    groups = Groups.from_keys(entries, entries.shape[0], mask=entries != -1)
    rows = gather(table, groups.keys, sparse_grad=module.sparse)
    shares = groups.counts.clamp(min=1).double().reciprocal().to(rows.dtype)
    # The values stay as they are, and each row gets that share of its gradient.
    return rows.detach().lerp(rows, shares[:, None]), groups.index.view(ids.shape), False


def _limit_norms(table: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> None:
    ids = ids.flatten()
    rows = gather(table, ids).to(torch.promote_types(table.dtype, torch.float32))
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    scales = torch.where(norms > max_norm, max_norm / (norms + _NORM_EPS), 1)
    scatter_(table, rows * scales, ids, reduce="assign")
