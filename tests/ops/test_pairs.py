"""Copies and sums of many pairs."""

import copy
import gc
import io
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import scatterops
from cases import FLOATS, NUMBERS, OPAQUE, assert_same, layouts
from scatterops import TensorPairs, add_many_, copy_many_, reference


def numbers(shape, dtype, device):
    return (torch.randn(shape, device=device) * 30).to(dtype)


def assert_follows(name, buffers, views, **options):
    """`views` makes the targets and sources of the buffers, which are compared whole."""
    wanted = [buffer.clone() for buffer in buffers]
    getattr(reference, name)(*views(*wanted), **options)
    assert getattr(scatterops, name)(*views(*buffers), **options) is None
    for got, want in zip(buffers, wanted, strict=True):
        assert_same(got, want)


def ragged(lengths, seed):
    """Stretches with gaps between them, at every alignment."""
    draw, start, slices = random.Random(seed), 0, []
    for length in lengths:
        start += draw.randrange(17)
        slices.append(slice(start, start := start + length))
    return slices


LENGTHS = {
    "one": [5],
    "short": list(range(70)),
    "round chunks": [1023, 1024, 2048, 4095, 4096, 4097, 8192, 16_384, 16_385, 0, 70_001],
    "several tables": [at % 41 for at in range(2500)],
}


def assert_ragged_follows(name, lengths, dtypes, device, **options):
    buffers = [numbers(sum(lengths) + 17 * len(lengths), dtype, device) for dtype in dtypes]

    def views(*both):
        return [[one[part] for part in ragged(lengths, at)] for at, one in enumerate(both)]

    assert_follows(name, buffers, views, **options)


each_lengths = pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
MIXES = [(torch.float32, half) for half in FLOATS[2:]]


@each_lengths
@pytest.mark.parametrize("dtypes", [(dtype, dtype) for dtype in NUMBERS + OPAQUE] + MIXES, ids=str)
def test_copy(lengths, dtypes, device):
    assert_ragged_follows("copy_many_", lengths, dtypes, device)


@each_lengths
@pytest.mark.parametrize("dtypes", [(dtype, dtype) for dtype in NUMBERS] + MIXES, ids=str)
def test_add(lengths, dtypes, device):
    for alpha in (1, -0.3 if dtypes[0].is_floating_point else -3):
        assert_ragged_follows("add_many_", lengths, dtypes, device, alpha=alpha)


@pytest.mark.parametrize("where", ["number", "host", "device"])
def test_pairs_of_many_dtypes_share_an_alpha(where, device):
    for dtypes, alpha in ((NUMBERS, torch.tensor(3)), (FLOATS, torch.tensor(0.1).double())):
        alpha = {"number": alpha.item(), "host": alpha, "device": alpha.to(device)}[where]
        buffers = [numbers((2, 999), dtype, device) for dtype in dtypes]
        assert_follows("add_many_", buffers, lambda *all: zip(*all, strict=True), alpha=alpha)


@pytest.mark.parametrize("name", ["copy_many_", "add_many_"])
@pytest.mark.parametrize("dtypes", [(torch.float64,) * 2, (torch.bfloat16,) * 2, MIXES[0]], ids=str)
def test_layouts(name, dtypes, device):
    dst, src = (numbers((9, 5, 7, 33), dtype, device) for dtype in dtypes)
    srcs = [*layouts(src), src[:1, :, :1].expand_as(src)]
    pairs = [(view, other) for other in srcs for view in layouts(dst)]
    dsts, srcs = zip(*pairs, strict=True)
    wanted = [dst.clone() for _ in dsts]
    getattr(reference, name)(wanted, srcs)
    getattr(scatterops, name)(dsts, srcs)
    assert_same(list(dsts), wanted)


def test_columns_of_one_buffer_share_nothing(device):
    table = numbers((300, 400), torch.float32, device)
    assert_follows("copy_many_", [table], lambda t: (t.unbind(1)[::2], t.unbind(1)[1::2]))


OVERLAPS = {
    "one target": lambda flat: [flat[:9001]] * 12,
    "more repeats than a table holds": lambda flat: [flat[:7], flat[50:57]] * 900,
    "sliding windows": lambda flat: [flat[at * 701 :][:5000] for at in range(30)][::-1],
    "nested": lambda flat: [flat[100:200], flat, flat[199:9000], flat[:101], flat[20_000:]],
    "transposed": lambda flat: [flat[:9000].view(90, 100).t(), flat[50:5000]] * 2,
    "with gaps": lambda flat: [flat[::2], flat[1::2], flat[::3], flat[5:9000], flat[::2]],
}


@pytest.mark.parametrize("targets", OVERLAPS.values(), ids=OVERLAPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_targets_that_overlap_get_their_sources_in_order(targets, dtype, device):
    flat = numbers(30_000, dtype, device)
    srcs = [
        numbers(dst.shape, dtype, device) * 9 ** (at % 4) for at, dst in enumerate(targets(flat))
    ]
    assert_follows("add_many_", [flat], lambda buffer: (targets(buffer), srcs))
    with pytest.raises(ValueError, match=r"the targets of pairs \d+ and \d+ share memory"):
        copy_many_(targets(flat), srcs)


stretches = st.tuples(st.integers(0, 60), st.integers(1, 3))


@given(st.lists(st.tuples(st.integers(0, 6), stretches, stretches), max_size=6), st.booleans())
@settings(max_examples=300)
def test_just_the_overlaps_that_matter_are_refused(device, pairs, adds):
    def views(flat):
        return [
            [flat[pair[side][0] :: pair[side][1]][: pair[0]] for pair in pairs] for side in (1, 2)
        ]

    written, read = ([at for view in side for at in view] for side in views(range(80)))
    flat, name = numbers(80, torch.float32, device), "add_many_" if adds else "copy_many_"
    if set(written) & set(read) or (not adds and len(set(written)) < len(written)):
        with pytest.raises(ValueError, match=r"shares? memory"):
            getattr(scatterops, name)(*views(flat))
    else:
        assert_follows(name, [flat], views)


def test_views_whose_memory_does_not_hold_their_values(device):
    def views(dst, src):
        return [dst[0].conj(), dst[1], dst[2].conj().imag], [src[0], src[1].conj(), src[2].real]

    buffers = [torch.randn(3, 50, dtype=torch.cfloat, device=device) for _ in range(2)]
    assert_follows("copy_many_", buffers, views)
    lazy = buffers[0].conj().imag
    with pytest.raises(ValueError, match="pair 0 has a conjugate, negated or misaligned view"):
        add_many_([lazy, lazy], [buffers[1].real] * 2)


def test_misaligned_memory():
    dst, src = (torch.frombuffer(bytearray(41), dtype=torch.float32, offset=1) for _ in range(2))
    pairs = TensorPairs([dst], [src])
    for value in (1, 2):
        src.fill_(value)
        pairs.add_()
    assert dst.tolist() == [3] * 10


def test_nothing_to_do(device):
    add_many_([], [], alpha=2)
    copy_many_([torch.empty(0, 3, device=device)], [torch.empty(0, 3, device=device)])
    pairs = TensorPairs([], [])
    pairs.copy_()
    assert len(pairs) == 0


def test_an_average_of_weights(device):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).to(device)
    average = copy.deepcopy(model.to(memory_format=torch.channels_last))
    pairs = TensorPairs(average.parameters(), model.parameters())
    with pytest.raises(RuntimeError, match="pair 0: the target requires a gradient"):
        pairs.add_()
    with torch.no_grad():
        pairs.add_(alpha=2)
        assert_same(list(average.parameters()), [3 * weight for weight in model.parameters()])
    average.requires_grad_(False)
    pairs.copy_()
    assert_same(average.state_dict(), model.state_dict())


def test_autograd_sees_the_write(device):
    x, factor = torch.ones(2, device=device, requires_grad=True), torch.ones(2, device=device)
    pairs, product = TensorPairs([factor], [x.detach()]), x * factor
    pairs.add_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_pairs_keep_their_memory(device):
    dst, src = torch.zeros(5000, device=device), torch.ones(5000, device=device)
    pairs = TensorPairs([dst], [src])
    src.data = torch.empty(0, device=device)
    del src
    gc.collect()
    torch.full((5000,), 7.0, device=device)
    pairs.add_()
    assert dst.unique().tolist() == [1]


def test_pairs_pickle_with_their_tensors(device):
    dst, file = torch.zeros(2, device=device), io.BytesIO()
    torch.save((dst, TensorPairs([dst], [dst + 1])), file)
    loaded, pairs = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    pairs.add_(4)
    assert (dst.tolist(), loaded.tolist()) == ([0, 0], [4, 4])


def test_a_graph_outlives_the_call(cuda):
    dsts = list(torch.zeros(2000, 33, device=cuda))
    srcs, alpha = torch.ones(2000, 33, device=cuda), torch.ones((), device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add_many_(dsts, list(srcs), alpha=alpha)
    graph.replay()
    srcs *= 2
    alpha *= 3
    graph.replay()
    assert torch.stack(dsts).unique().tolist() == [7]


def test_thousands_of_pairs_take_a_handful_of_launches(cuda):
    flat = torch.zeros(2, 9000, device=cuda)
    pairs = TensorPairs([flat[0, at * 3 :][:8] for at in range(2000)], [flat[1, :8]] * 2000)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        pairs.add_()
        torch.cuda.synchronize()
    assert 1 <= sum("copy_or_add_pairs" in event.name for event in profile.events()) <= 3


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_calls_change_their_inputs(backend, device):
    a, b, one = (torch.full((3,), value, device=device) for value in (0.0, 10.0, 1.0))
    pairs = TensorPairs([a, b], [one, one])

    @torch.compile(backend=backend, fullgraph=True)
    def step():
        pairs.add_(2)
        add_many_([b, b[1:]], [a, a[1:]])

    step()
    assert (a.tolist(), b.tolist()) == ([2, 2, 2], [14, 16, 16])


def test_a_decomposed_export_keeps_overlapping_sums(device):
    class Sums(torch.nn.Module):
        def forward(self, src):
            total = src * 10
            add_many_([total, total[1:], total], [src, src[:2], src])
            return total

    src = torch.tensor([1.0, 2, 3], device=device)
    program = torch.export.export(Sums(), (src,)).run_decompositions()
    assert program.module()(src).tolist() == [12, 25, 38]


# Each takes a target and a source of [2, 3] float32, and gives those of pair 1.
MISMATCHES = [
    (lambda d, s: (d, s.t()), ValueError, r"pair 1: the source has shape \[3, 2\]"),
    (lambda d, s: (d, s.double()), TypeError, "pair 1: the source is torch.float64"),
    (lambda d, s: (d.half(), s), TypeError, "pair 1: the source is torch.float32"),
    (lambda d, s: (d, s.to("meta")), ValueError, "pair 1: the source is on meta"),
    (lambda d, s: (d.to("meta"), s.to("meta")), ValueError, "pair 1: the target is on meta"),
    (lambda d, s: (d, None), TypeError, "pair 1: the source is NoneType"),
    (lambda d, s: (d.to_sparse(), s), TypeError, "pair 1: the target is sparse"),
    (lambda d, s: (d[:1].expand(2, 3), s), ValueError, "pair 1 has a target whose elements share"),
    (lambda d, s: (d, d), ValueError, "target of pair 1 shares memory with the source of pair 1"),
    (lambda d, s: (s, d), ValueError, "target of pair 1 shares memory with the source of pair 0"),
    (lambda d, s: (d.requires_grad_(), s), RuntimeError, "pair 1: the target requires a gradient"),
]


@pytest.mark.parametrize(
    ("spoil", "error", "message"), MISMATCHES, ids=[row[2] for row in MISMATCHES]
)
@pytest.mark.parametrize("call", [copy_many_, add_many_, lambda *both: TensorPairs(*both).add_()])
def test_a_mismatch_names_its_pair_and_changes_nothing(call, spoil, error, message, device):
    first, src = torch.zeros(2, 3, device=device), torch.ones(2, 3, device=device)
    dst, other = spoil(first.clone(), src)
    with pytest.raises(error, match=message):
        call([first, dst], [src, other])
    assert not first.any()


def test_other_refusals(device):
    dsts, srcs = (
        [torch.full((2,), value, device=device) for value in pair] for pair in ((0.0, 0), (1.0, 1))
    )
    with pytest.raises(ValueError, match="srcs has 1 tensors, but needs 2"):
        copy_many_(dsts, srcs[:1])
    with pytest.raises(TypeError, match="dsts is Tensor, but needs to be a list"):
        copy_many_(dsts[0], srcs)
    with pytest.raises(TypeError, match=r"pair 1: alpha is 0\.5"):
        add_many_(dsts, srcs, alpha=0.5)
    with pytest.raises(TypeError, match="pair 1 can only be copied"):
        add_many_([dsts[0], dsts[1].bool()], [srcs[0], srcs[1].bool()])
    assert not dsts[0].any()


@pytest.mark.parametrize("name", ["copy_many_", "add_many_"])
def test_thousands_of_columns(name, device):
    """Targets and sources interleave in one buffer, so all their address ranges overlap."""

    def views(buffer):
        return buffer[:, ::2].unbind(1), buffer[:, 1::2].unbind(1)

    assert_follows(name, [numbers((4, 4000), torch.float32, device)], views)


def test_an_overlap_among_many_columns_is_found(device):
    buffer, ones = torch.zeros(4, 500, device=device), torch.ones(4, device=device)
    for other in (buffer[:, 77], buffer[1:, 77], buffer[2, 75:79], buffer.view(-1)[498:502]):
        dsts, srcs = [*buffer.unbind(1), other], [*[ones] * 500, ones[: len(other)]]
        with pytest.raises(ValueError, match="memory"):
            copy_many_(dsts, srcs)
        buffer.zero_()
        add_many_(dsts, srcs)
        assert (other.unique().tolist(), buffer.sum().item()) == ([2], 2000 + len(other))


@pytest.mark.parametrize("side", [0, 1])
def test_pairs_follow_a_storage_that_moves(side, device):
    tensors = torch.zeros(50_000, device=device), torch.ones(50_000, device=device)
    pairs, moved = TensorPairs(tensors[:1], tensors[1:]), tensors[side]
    for step, move in enumerate(
        [moved.share_memory_, lambda: moved.resize_(99_000).resize_(50_000)][::-1]
    ):
        move()
        pairs.add_()
        assert tensors[0].unique().tolist() == [step + 1]


def test_pairs_refuse_a_tensor_that_was_resized_or_freed(device):
    buffer, src = torch.zeros(9, device=device), torch.ones(4, device=device)
    pairs = TensorPairs([buffer[5:]], [src])
    src.resize_(1000)
    for _ in range(2):
        with pytest.raises(ValueError, match="pair 0: the source has shape"):
            pairs.copy_()
    src.resize_(4)
    for size in (0, 32):
        buffer.untyped_storage().resize_(size)
        with pytest.raises(ValueError, match=f"storage has been resized to {size} bytes"):
            pairs.copy_()
    buffer.untyped_storage().resize_(36)  # as FSDP gathers a parameter again
    pairs.copy_()
    assert buffer[5:].tolist() == [1] * 4


def test_a_move_does_not_rebind_a_tensor_whose_data_was_replaced(device):
    dst, src = torch.zeros(4, device=device), torch.ones(4, device=device)
    pairs, first = TensorPairs([dst], [src]), dst.data
    dst.data = torch.zeros_like(dst)
    src.resize_(1000).resize_(4)
    pairs.copy_()
    assert (first.tolist(), dst.tolist()) == ([1] * 4, [0] * 4)


def without_memory(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda src: src.view(3, 2), ValueError),
        (lambda src: src.view(2, 3, 1), ValueError),
        (lambda src: src.bool(), TypeError),
        (lambda src: src.to_sparse(), TypeError),
        (lambda src: src.to("meta"), ValueError),
        (lambda src: src.tolist(), TypeError),
        (without_memory, ValueError),
    ],
)
def test_the_last_of_many_pairs_is_checked_too(spoil, error, device):
    dsts = [torch.zeros(2, 3, dtype=torch.int8, device=device) for _ in range(50)]
    srcs = [torch.ones_like(dst) for dst in dsts]
    with pytest.raises(error):
        copy_many_(dsts, [*srcs[:-1], spoil(srcs[-1])])
    assert not torch.stack(dsts).any()


def test_a_lazy_view_among_plain_pairs(device):
    src = torch.tensor([1 + 2j, 3j], device=device)
    dsts = [torch.zeros_like(src), torch.zeros_like(src), torch.zeros(2, device=device)]
    copy_many_(dsts[:2], [src, src.conj()])
    copy_many_([torch.zeros_like(dsts[2]), dsts[2]], [src.real, src.conj().imag])
    assert [dst.tolist() for dst in dsts] == [[1 + 2j, 3j], [1 - 2j, -3j], [-2, -3]]
