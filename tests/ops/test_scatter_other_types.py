"""Reductions of bool, short and unsigned integers and complex numbers, against NumPy."""

import numpy as np
import pytest
import torch

import scatterops
from scatterops import Groups, reference, scatter, scatter_, scatter_max, scatter_nd

UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
ONNX_NAMES = {"sum": "add", "prod": "mul", "min": "min", "max": "max"}
INTEGERS = [np.bool_, np.int8, np.uint8, np.int16, np.uint16, np.uint32, np.uint64]
CALLS = [
    *((dtype, reduce) for dtype in INTEGERS for reduce in UFUNCS),
    *((dtype, reduce) for dtype in (np.complex64, np.complex128) for reduce in ("sum", "prod")),
]


def values(rows, dtype, random):
    """Integers of the whole range, and complex numbers whose sums and products are exact."""
    if np.issubdtype(dtype, np.complexfloating):
        return random.choice([1, -1, 1j, 1 + 1j, 2 - 1j], (rows, 3)).astype(dtype)
    if dtype is np.bool_:
        return random.random((rows, 3)) < 0.7
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (rows, 3), dtype, True)


@pytest.mark.parametrize(("dtype", "reduce"), CALLS)
def test_against_numpy(dtype, reduce, device):
    random = np.random.default_rng(0)
    src, old, ids = values(30, dtype, random), values(6, dtype, random), random.integers(0, 5, 30)
    updated = old.copy()
    UFUNCS[reduce].at(updated, ids, src)
    fresh = [UFUNCS[reduce].reduce(src[ids == at], dtype=dtype).tolist() for at in range(5)]
    src, old, ids = (torch.from_numpy(one).to(device) for one in (src, old, ids))
    name, empty = ONNX_NAMES[reduce], [int(reduce == "prod")] * 3
    for index in (ids, Groups(ids, 6)):
        result = scatter(src, index, 0, 6, reduce)
        assert (result.dtype, result.tolist()) == (src.dtype, [*fresh, empty])
        replaced = scatter_(old.clone(), src, index, 0, reduce, include_self=False)
        assert replaced.tolist() == [*fresh, old[5].tolist()]
    for result in (
        scatter_(old.clone(), src, ids, 0, reduce),
        scatter_nd(old, ids[:, None], src, name),
        scatterops.scatter_nd_(old.clone(), ids[:, None], src, name),
        scatterops.scatter_elements(old, ids[:, None].repeat(1, 3), src, 0, name),
    ):
        assert (result.dtype, result.tolist()) == (src.dtype, updated.tolist())
    if reduce == "max":
        assert scatter_max(src, ids, 0, 6)[0].tolist() == [*fresh, empty]


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod"])
def test_complex_gradients(reduce, device):
    src = torch.randn(2, 7, dtype=torch.cdouble, device=device)
    src[0, 2], ids = 0, torch.tensor([0, 2, 0, -1, 0, 2, 0], device=device)

    def model(src):
        return scatter(src.conj(), ids, 1, 4, reduce, fill=1j)

    want = reference.scatter(src.conj(), ids, 1, 4, reduce, fill=1j)
    torch.testing.assert_close(model(src), want)
    assert torch.autograd.gradcheck(model, src.requires_grad_(), nondet_tol=1e-12)


def test_the_drop_in_multiplies_complex_numbers(device):
    src, ids = torch.tensor([1j, 1j, 2], device=device), torch.tensor([0, 0, 2], device=device)
    assert scatterops.compat.torch_scatter.scatter_mul(src, ids).tolist() == [-1, 1, 2]


def test_means_of_unsigned_integers(device):
    src, ids = torch.tensor([[2**32 - 1, 2**32 - 4], [0, 0]], device=device)
    assert scatter(src.to(torch.uint32), ids, reduce="mean").tolist() == [2**32 - 3]
    with pytest.raises(TypeError, match="uint64, but mean needs"):
        scatter(src.to(torch.uint64), ids, reduce="mean")
