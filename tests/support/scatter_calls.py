"""A table of calls in torch_scatter's API, and their results by plain loops."""

import itertools
from dataclasses import dataclass

import pytest
import torch

LENGTH, SIZE = 11, 5


@dataclass(frozen=True)
class Shapes:
    """`index` is the shape of the ids before they are expanded."""

    name: str
    src: tuple
    index: tuple
    dim: int
    expands: bool = False


SEGMENTED = [
    Shapes("vector", (LENGTH,), (LENGTH,), 0),
    Shapes("rows", (LENGTH, 2, 3), (LENGTH,), 0),
    Shapes("shared by a batch", (2, LENGTH, 3), (1, LENGTH), 1),
    Shapes("batched", (2, LENGTH, 3), (2, LENGTH), 1),
    Shapes("batched along the last", (3, 2, LENGTH), (3, 2, LENGTH), 2),
    Shapes("half shared", (2, 3, LENGTH), (2, 1, LENGTH), 2),
    Shapes("no entries", (0, 3), (0,), 0),
    Shapes("no entries in a batch", (2, 0, 3), (2, 0), 1),
    Shapes("no batch", (0, LENGTH), (0, LENGTH), 1),
]
ANY = [
    *SEGMENTED,
    Shapes("vector along the last", (2, 3, LENGTH), (LENGTH,), -1),
    Shapes("vector along the middle", (2, LENGTH, 3), (LENGTH,), -2),
    Shapes("column", (LENGTH, 3), (LENGTH, 1), 0),
    Shapes("expanded", (LENGTH, 3), (LENGTH, 1), 0, expands=True),
    Shapes("by element", (LENGTH, 3), (LENGTH, 3), 0),
    Shapes("in the middle", (2, LENGTH, 3), (2, LENGTH, 3), 1),
    Shapes("with a gap", (LENGTH, 2, 3), (LENGTH, 1, 3), 0),
    Shapes("one id a row", (2, LENGTH), (2, 1), 1),
]
HOWS = ["sum", "add", "mean", "min", "max"]
STATISTICS = ["softmax", "log_softmax", "logsumexp", "std"]


@dataclass(frozen=True)
class Call:
    form: str
    how: str
    shapes: Shapes

    @property
    def name(self):
        if self.form == "scatter":
            return f"scatter_{self.how}"
        return f"gather_{self.form}" if self.how == "gather" else f"segment_{self.how}_{self.form}"

    @property
    def dim(self):
        return self.shapes.dim % len(self.shapes.src)

    @property
    def takes_out(self):
        return "softmax" not in self.how

    def inputs(self, dtype, device):
        """The source, the index, and values for `out`. Group 1 is empty."""
        by_entry, dim = self.shapes.src, self.dim
        by_group = (*by_entry[:dim], SIZE, *by_entry[dim + 1 :])
        index = torch.tensor([0, 2, 3, 4])[torch.randint(4, self.shapes.index)]
        if self.form == "coo":
            index = index.sort().values
        elif self.form == "csr":
            index = (index[..., None] < torch.arange(SIZE + 1)).sum(-2)
        if self.shapes.expands:
            index = index.expand(by_entry)
        shapes = (by_group, by_entry) if self.how == "gather" else (by_entry, by_group)
        src, out = (_values(shape, dtype, self.how).to(device) for shape in shapes)
        return src, index.to(device), out

    def run(self, package, src, index, out):
        options = {} if out is None else {"out": out}
        if self.form == "scatter":
            options["dim"] = self.shapes.dim
        if self.form != "csr" and self.how != "gather":
            options["dim_size"] = SIZE
        return getattr(package, self.name)(src, index, **options)

    def by_loops(self, src, index, old):
        shape, dim = self.shapes.src, self.dim
        if self.form == "csr":
            index = (
                torch.arange(shape[dim], device=src.device)[:, None] >= index[..., None, 1:]
            ).sum(-1)
        if index.dim() == 1:
            index = index[(None,) * dim]
        index = index[(..., *[None] * (len(shape) - index.dim()))].expand(shape)
        if self.how == "gather":
            return src.gather(dim, index.long())
        vectors, ids = src.movedim(dim, -1).cpu(), index.movedim(dim, -1).cpu()
        olds = None if old is None or self.form == "csr" else old.movedim(dim, -1).cpu()
        out = vectors.new_zeros(*vectors.shape[:-1], SIZE if self.takes_out else shape[dim])
        out = out + vectors.sum().mul(0).to(out.dtype)  # so that an empty one has a gradient too
        arg = torch.full(out.shape, shape[dim])
        for *others, group in itertools.product(*map(range, (*vectors.shape[:-1], SIZE))):
            places, at = (ids[(*others,)] == group).nonzero()[:, 0], (*others, group)
            values = vectors[(*others, places)]
            if not self.takes_out:
                out[(*others, places)] = getattr(values, self.how)(0)
                continue
            before = values[:0] if olds is None else olds[at][None]
            out[at] = self._reduced(values, before)
            if self.how in ("min", "max") and len(values) and not (before == out[at]).any():
                arg[at] = places[(values == out[at]).nonzero()[0, 0]]
        out, arg = (one.movedim(-1, dim).to(src.device) for one in (out, arg))
        return (out, arg) if self.how in ("min", "max") else out

    def _reduced(self, values, before):
        both, count = torch.cat([before, values]), max(len(values), 1)
        if self.how == "mean":
            whole = "floor" if self.form == "scatter" else "trunc"
            return both.sum().div(count, rounding_mode=None if both.is_floating_point() else whole)
        if self.how == "std":
            squares = (values - values.sum() / count).square().sum() + before.sum()
            return (squares / max(count - 1, 1)).sqrt() if squares else 0
        if self.how in ("min", "max"):
            return getattr(both, self.how)(0).values if len(both) else 0
        if self.how == "logsumexp":
            return both.logsumexp(0) if len(both) else 0
        return both.prod() if self.how == "mul" else both.sum()


def _values(shape, dtype, how):
    if not dtype.is_floating_point:
        return torch.randint(-2 if dtype.is_signed else 0, 3, shape).to(dtype)
    return (torch.rand(shape) + 0.5 if how == "std" else torch.randn(shape)).to(dtype)


CALLS = [
    *(Call("scatter", how, shapes) for how in (*HOWS, "mul", *STATISTICS) for shapes in ANY),
    *(
        Call(form, how, shapes)
        for form in ("coo", "csr")
        for how in (*HOWS, "gather")
        for shapes in SEGMENTED
        if (form, how, shapes.name) != ("csr", "gather", "no batch")  # nothing tells its length
    ),
]


def each_call(keep=lambda call: True):
    calls = [call for call in CALLS if keep(call)]
    return pytest.mark.parametrize(
        "call", calls, ids=lambda one: f"{one.name}-{one.shapes.name.replace(' ', '_')}"
    )


def with_gradient(function, src, index, old, wanted=True):
    """The results, what a given `out` then holds, and the gradient of a float source."""
    src = src.clone().requires_grad_(wanted and src.is_floating_point())
    out = None if old is None else old.clone()
    results = function(src, index, out)
    results = list(results) if isinstance(results, tuple) else [results]
    if src.requires_grad:
        weights = torch.arange(results[0].numel(), device=src.device).view(results[0].shape).cos()
        results += torch.autograd.grad(results[0], src, weights.to(results[0].dtype))
    return results, out
