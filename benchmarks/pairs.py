"""Rows that copy or add many pairs of tensors."""

from functools import partial

import torch

import scatterops
from benchmarks.rows import Case, Inputs, K, M, Row
from scatterops import reference
from scatterops._debug import check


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
        partial(check.run_many, operation, ours, getattr(reference, operation), dsts, srcs),
    )


small, large = partial(many, count=2000, longest=4 * K), partial(many, count=500, longest=M)

SMALL, LARGE = "2,000 tensors of up to 4k elements", "500 tensors of up to 1M elements"

ROWS = [
    Row("copy-many", f"Copy {SMALL} with a TensorPairs", small, wall=True, in_manual=True),
    Row("add-many", f"Add {SMALL} with a TensorPairs", partial(small, name="add"), wall=True),
    Row("copy-many-large", f"Copy {LARGE} with a TensorPairs", large, wall=True, on_cpu=True),
    Row("add-many-large", f"Add {LARGE} with a TensorPairs", partial(large, name="add")),
    Row(
        "copy-many-unplanned",
        f"Copy {SMALL} with copy_many_",
        partial(small, planned=False),
        wall=True,
        in_manual=True,
    ),
]
