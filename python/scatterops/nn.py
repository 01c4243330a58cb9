"""`torch.nn.Embedding` and `EmbeddingBag` on our kernels.

Each is a subclass that replaces only `forward`, so it has the same arguments and `state_dict`. An
id of -1 is padding too.
"""

import torch
from torch import Tensor

from scatterops import Groups, embedding_bag, gather, scatter_
from scatterops._ops import unscriptable
from scatterops._portable.bags import in_bags
from scatterops._runtime import checks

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
        is_padding = (input.long() == self.padding_idx)[..., None]
        return torch.where(is_padding, self.weight.detach()[self.padding_idx], rows)


class EmbeddingBag(torch.nn.EmbeddingBag):
    """Looks up rows and reduces each bag of them. Every mode takes `sparse=True` and
    `per_sample_weights`."""

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        table, ids, sparse_grad = _prepared(self, input, offsets)
        return embedding_bag(
            table,
            ids,
            offsets,
            self.mode,
            weight=per_sample_weights,
            sparse_grad=sparse_grad,
            include_last_offset=self.include_last_offset,
        )


unscriptable(Embedding)
unscriptable(EmbeddingBag)


def _prepared(
    module: Embedding | EmbeddingBag, ids: Tensor, offsets: Tensor | None = None
) -> tuple[Tensor, Tensor, bool]:
    """Applies the options that both modules have. Returns the table and the ids to look up, and
    whether that lookup has a sparse gradient."""
    name, table = type(module).__name__, module.weight
    reads_rows = module.max_norm is not None or module.scale_grad_by_freq
    if not reads_rows and module.padding_idx is None:
        return table, ids, module.sparse

    entries = checks.ids(name, "input", ids, table.device, any_shape=True).long()
    if reads_rows and offsets is not None:
        bounds = checks.ids(name, "offsets", offsets, table.device).long()
        if not module.include_last_offset:
            bounds = torch.cat([bounds, bounds.new_full((1,), entries.shape[0])])
        entries = in_bags(entries, checks.offsets(name, bounds))
    if module.max_norm is not None:
        _limit_norms(table.detach(), entries, module.max_norm, module.norm_type)
    if module.padding_idx is not None:
        entries = entries.masked_fill(entries == module.padding_idx, -1)
    if not module.scale_grad_by_freq:
        return table, entries.view(ids.shape), module.sparse
    rows, entries = _scaled_by_frequency(table, entries, module.sparse)
    return rows, entries.view(ids.shape), False


def _limit_norms(table: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> None:
    rows = gather(table, ids).to(checks.accumulator(table.dtype))
    norms = torch.linalg.vector_norm(rows, norm_type, dim=1, keepdim=True)
    scales = torch.where(norms > max_norm, max_norm / (norms + _NORM_EPS), 1)
    scatter_(table, rows * scales, ids, reduce="assign")


def _scaled_by_frequency(table: Tensor, ids: Tensor, sparse_grad: bool) -> tuple[Tensor, Tensor]:
    """The distinct rows that `ids` name, and each id's place among them. The gradient of such a row
    is divided by the number of its ids."""
    gather(table.detach()[:, :0], ids)  # reports a bad id by its own position
    groups = Groups.from_keys(ids, ids.shape[0], mask=(ids >= 0) & (ids < table.shape[0]))
    rows = gather(table, groups.keys, sparse_grad=sparse_grad)
    shares = groups.counts.clamp(min=1).double().reciprocal().to(rows.dtype)
    zeros = (rows - rows.detach()).nan_to_num()  # which carry the gradient
    return rows.detach() + zeros * shares[:, None], groups.index
