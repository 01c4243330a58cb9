"""Bad arguments raise an error that names the operation and the argument, and change nothing."""

import pytest
import torch

from cases import assert_same
from scatterops import (
    Edges,
    Groups,
    gather,
    group_rank,
    scatter,
    scatter_,
    scatter_max,
    scatter_min,
)


class Given:
    def __init__(self, device):
        self.out = torch.ones(3, 4, device=device)
        self.src = torch.ones(5, 4, device=device)
        self.ids = torch.tensor([0, 2, 2, 1, 0], device=device)
        self.huge = self.ids[:1].expand(2**31)


# fmt: off
REFUSED = [
    (TypeError, "gather: src is list", lambda a: gather([1], a.ids)),
    (TypeError, "gather: index is list", lambda a: gather(a.src, [1])),
    (TypeError, "gather: index is torch.float32", lambda a: gather(a.src, a.ids.float())),
    (TypeError, "gather: index is torch.bool", lambda a: gather(a.src, a.ids.bool())),
    (TypeError, "gather: src is sparse", lambda a: gather(a.src.to_sparse(), a.ids)),
    (TypeError, "gather: src is torch.bool, but alpha",
     lambda a: gather(a.src > 0, a.ids, alpha=2)),
    (TypeError, "gather: alpha is 0.5", lambda a: gather(a.src.int(), a.ids, alpha=0.5)),
    (TypeError, "gather: alpha is", lambda a: gather(a.src.int(), a.ids, alpha=a.src[0, 0] / 2)),
    (TypeError, "gather: alpha is '2'", lambda a: gather(a.src, a.ids, alpha="2")),
    (ValueError, "gather: alpha is .* int64", lambda a: gather(a.src.int(), a.ids, alpha=2**63)),
    (ValueError, "gather: alpha has shape", lambda a: gather(a.src, a.ids, alpha=a.src[0])),
    (ValueError, "gather: alpha requires",
     lambda a: gather(a.src, a.ids, alpha=torch.ones((), requires_grad=True))),
    (ValueError, "gather: index .* be on meta", lambda a: gather(a.src.to("meta"), a.ids)),
    (ValueError, "gather: index is on meta", lambda a: gather(a.src, a.ids.to("meta"))),
    (ValueError, "gather: dim is 2", lambda a: gather(a.src, a.ids, 2)),
    (ValueError, "gather: dim is 0, but src has 0", lambda a: gather(a.src[0, 0], a.ids)),
    (ValueError, "gather: out has shape", lambda a: gather(a.src, a.ids, out=a.out)),
    (ValueError, "gather: out shares memory with src", lambda a: gather(a.src, a.ids, out=a.src)),
    (ValueError, "gather: out shares memory with index",
     lambda a: gather(a.ids.clone(), a.ids, out=a.ids)),
    (ValueError, r"gather: src.size\(dim\) is 5", lambda a: gather(a.src, Groups(a.ids))),
    (ValueError, "gather: index has 2147483648 entries", lambda a: gather(a.src, a.huge)),
    (RuntimeError, "gather: out is given",
     lambda a: gather(a.src.requires_grad_(), a.ids[:3], out=a.out)),
    (TypeError, "scatter: src is torch.float8",
        lambda a: scatter(a.src.to(torch.float8_e5m2), a.ids)),
    (TypeError, "scatter: index is Edges, .* edges.dst",
        lambda a: scatter(a.src, Edges(a.ids, a.ids, 3))),
    (TypeError, "gather: index is Edges, .* edges.src",
        lambda a: gather(a.out, Edges(a.ids, a.ids, 3))),
    (TypeError, "scatter: index is list, .* torch.tensor", lambda a: scatter(a.src, [0] * 5)),
    (ValueError, "scatter: index has shape .* pass the vector",
        lambda a: scatter(a.src, a.ids[:, None].expand(5, 4))),
    (TypeError, "scatter: fill is '0'", lambda a: scatter(a.src, a.ids, fill="0")),
    (ValueError, "scatter_max: fill is -inf, but needs to fit in torch.int64",
        lambda a: scatter_max(a.ids, a.ids, fill=-torch.inf)),
    (TypeError, "Groups.from_counts: counts is torch.float32",
        lambda a: Groups.from_counts(a.src[0])),
    (TypeError, "scatter: dim is 0.0", lambda a: scatter(a.src, a.ids, 0.0)),
    (TypeError, "scatter: dim_size is 3.0", lambda a: scatter(a.src, a.ids, 0, 3.0)),
    (TypeError, "scatter: deterministic", lambda a: scatter(a.src, a.ids, deterministic="yes")),
    (ValueError, "scatter: dim_size is -1", lambda a: scatter(a.src, a.ids, 0, -1)),
    (ValueError, "scatter: the size that index needs",
     lambda a: scatter(a.src, torch.full_like(a.ids, 2**63 - 1))),
    (ValueError, "scatter: reduce is 'add'", lambda a: scatter(a.src, a.ids, reduce="add")),
    (ValueError, "scatter: index has shape", lambda a: scatter(a.src, a.ids[:, None])),
    (ValueError, "scatter: index has 4 entries", lambda a: scatter(a.src, a.ids[:4])),
    (ValueError, "scatter: dim_size is 4, but index has 3",
     lambda a: scatter(a.src, Groups(a.ids), 0, 4)),
    (TypeError, "scatter_min: src is torch.complex64", lambda a: scatter_min(a.src * 1j, a.ids)),
    (ValueError, "scatter_max: index has 5 entries", lambda a: scatter_max(a.src, a.ids, 1)),
    (TypeError, "scatter_: out is NoneType", lambda a: scatter_(None, a.src, a.ids)),
    (TypeError, "scatter_: out is torch.float32", lambda a: scatter_(a.out, a.src.double(), a.ids)),
    (TypeError, "scatter_: out is torch.float16",
     lambda a: scatter_(a.out.half(), a.src.bfloat16(), a.ids)),
    (ValueError, "scatter_: out has shape", lambda a: scatter_(a.out[:, :2], a.src, a.ids)),
    (ValueError, "scatter_: out has shape", lambda a: scatter_(a.out[0], a.src, a.ids[:4], 1)),
    (ValueError, "scatter_: out shares memory with src",
     lambda a: scatter_(a.src[2:], a.src, a.ids)),
    (ValueError, "scatter_: out shares memory with src",
     lambda a: scatter_(torch.from_dlpack(a.src), a.src, a.ids)),
    (ValueError, "scatter_: out shares memory with alpha",
     lambda a: scatter_(a.out, a.src, a.ids, alpha=a.out[1, 1])),
    (ValueError, "scatter_: out has elements that share",
     lambda a: scatter_(a.out[:1].expand(3, 4), a.src, a.ids)),
    (ValueError, "scatter_: out has elements that share",
     lambda a: scatter_(a.out.as_strided((3, 4), (2, 1)), a.src, a.ids)),
    (RuntimeError, "scatter_: out is a leaf",
     lambda a: scatter_(a.out.requires_grad_(), a.src, a.ids)),
    (TypeError, "Groups: index is torch.float32", lambda a: Groups(a.ids.float())),
    (ValueError, "Groups: size is 2147483648", lambda a: Groups(a.ids, 2**31)),
    (ValueError, "Groups: index has 2147483648 entries", lambda a: Groups(a.huge)),
    (ValueError, "Groups.from_sorted: size is -2", lambda a: Groups.from_sorted(a.ids, -2)),
    (ValueError, "Groups.from_offsets: offsets is empty", lambda a: Groups.from_offsets(a.ids[:0])),
    (ValueError, "Groups.from_offsets: length is 2147483648",
     lambda a: Groups.from_offsets(a.ids[:2], 2**31)),
    (TypeError, "group_rank: index is torch.float32", lambda a: group_rank(a.ids.float())),
    (TypeError, "group_rank: size is 3.0", lambda a: group_rank(a.ids, 3.0)),
    (ValueError, "group_rank: size is -1", lambda a: group_rank(a.ids, -1)),
    (ValueError, "group_rank: index has shape", lambda a: group_rank(a.ids[None])),
    (ValueError, "group_rank: index has 2147483648 entries", lambda a: group_rank(a.huge)),
    (ValueError, "group_rank: size is 4, but index has 3", lambda a: group_rank(Groups(a.ids), 4)),
]
# fmt: on


@pytest.mark.parametrize(("error", "message", "call"), REFUSED, ids=[row[1] for row in REFUSED])
def test_refused(error, message, call, device):
    given, fresh = Given(device), Given(device)
    with pytest.raises(error, match=f"^{message}"):
        call(given)
    assert_same((given.out, given.src, given.ids), (fresh.out, fresh.src, fresh.ids))


def test_mixed_devices(cuda):
    here, there = Given("cpu"), Given(cuda)
    for name, call in [
        ("index", lambda: scatter(there.src, here.ids)),
        ("index", lambda: scatter(here.src, Groups(there.ids))),
        ("out", lambda: scatter_(here.out, there.src, there.ids)),
        ("alpha", lambda: gather(here.src, here.ids, alpha=there.src[0, 0])),
    ]:
        with pytest.raises(ValueError, match=f": {name} is on"):
            call()


@pytest.mark.parametrize(
    "halves", [(slice(0, 4), slice(4, 8)), (slice(0, 8, 2), slice(1, 8, 2))], ids=str
)
def test_column_slices_of_one_buffer_do_not_alias(halves, device):
    buffer = torch.ones(3, 8, device=device)
    out, src = (buffer[:, half] for half in halves)
    scatter_(out, src, torch.tensor([0, 0, 2], device=device))
    assert (out[:, 0].tolist(), src.unique().tolist()) == ([3, 1, 2], [1])


def test_out_of_memory_is_the_usual_error(device):
    given = Given(device)
    with pytest.raises(torch.OutOfMemoryError if device.type == "cuda" else RuntimeError):
        scatter(given.src, given.ids, 0, 2**50)
    assert scatter(given.src, given.ids)[:, 0].tolist() == [2, 1, 2]


@pytest.mark.parametrize("freed", ["src", "ids", "out"])
def test_a_view_of_a_storage_that_was_resized_to_zero(freed, device):
    """Its address is its offset, and so is not null."""
    given = Given(device)
    view = torch.stack([getattr(given, freed)] * 2)[1]
    setattr(given, freed, view)
    view.untyped_storage().resize_(0)
    calls = [lambda: scatter_(given.out, given.src, given.ids)]
    if freed != "out":
        calls.append(lambda: gather(given.src, given.ids))
        calls.append(lambda: scatter_max(given.src, given.ids, 0, 3))
    for call in calls:
        with pytest.raises(ValueError, match="storage has been resized to 0"):
            call()
