"""Rows that copy or add many pairs of tensors."""

from functools import partial

import torch

import scatterops
from benchmarks.rows import Case, Inputs, K, M, Row
from scatterops import _checking, reference


def many(
    inputs: Inputs, count: int, longest: int, name: str = "copy", planned: bool = True
) -> Case:
    lengths = torch.randint(1, inputs.count(longest) + 1, (count,)).tolist()
    dsts, srcs = ([torch.randn(length, device=inputs.device) for length in lengths] for _ in "ds")
    operation, peer = f"{name}_many_", f"_foreach_{name}_"
    ours = partial(getattr(scatterops, operation), dsts, srcs)
    if planned:
        ours = getattr(scatterops.TensorPairs(dsts, srcs), f"{name}_")
    return Case(
        operation,
        {"dsts": dsts, "srcs": srcs},
        {peer: partial(getattr(torch, peer), dsts, srcs)},
        (3 if name == "add" else 2) * 4 * sum(lengths),
        4 * sum(lengths) // 10,
        ours,
        partial(_checking.run_many, operation, ours, getattr(reference, operation), dsts, srcs),
    )


small, large = partial(many, count=2000, longest=4 * K), partial(many, count=500, longest=M)

ROWS = [
    Row("B1", "TensorPairs, copy 2,000 of 1 to 4k, wall time", small, speedup=3, wall=True),
    Row("B1a", "B1 with add, wall time", partial(small, name="add"), speedup=3, wall=True),
    Row("B2", "copy 500 of 1 to 1M, wall time", large, floors=1.15, cpu_speedup=1, wall=True),
    Row("B2a", "B2 with add", partial(large, name="add")),
    Row("B3", "B1 by copy_many_, which checks each time", partial(small, planned=False)),
]
