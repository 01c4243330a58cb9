"""The portable form: its results, when it is used, and programs that are shipped with it."""

import io
import itertools
import threading
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import scatterops
import shipping
from cases import REDUCTIONS, assert_same, each_case, index_forms
from clouds import GRID
from models import MODELS, each_model, inputs, with_gradient
from scatterops import Groups, portable, reference, scatter
from shipping import each_onnx_exporter, each_way, needs_torchscript

NAN, INF = torch.nan, torch.inf

pytestmark = pytest.mark.filterwarnings("error::torch.jit.TracerWarning")


class Namespaces(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(operator.namespace)
        return operator(*args, **kwargs or {})


def uses_kernels(function=scatter):
    with Namespaces() as mode:
        function(torch.ones(1), torch.zeros(1, dtype=torch.int64), 0, 1)
    return "scatterops" in mode.seen


# ---- Eager ----


@each_model
def test_values_and_gradients(model, device):
    arguments = inputs(device, 29, 8)
    with portable(), Namespaces() as mode:
        got = with_gradient(partial(model, scatterops), *arguments)
    assert mode.seen == {"aten"}
    assert_close(got, with_gradient(partial(model, reference), *arguments))


@each_case
def test_the_table_of_cases(case, device):
    ids = case.ids(device)
    for dtype, reduce in zip(itertools.cycle([torch.half, torch.int32]), [*REDUCTIONS, "mean"]):
        arguments = case.src(dtype, device, reduce), ids, case.dim, case.size, reduce
        with portable():
            got = scatter(*arguments)
        assert_same(got, reference.scatter(*arguments), reduce)
        assert got.is_contiguous()
    with portable():
        forms = index_forms(ids, case.size)[2:]
        ranks = [groups.rank for groups in forms]
    for groups, rank in zip(forms, ranks, strict=True):
        assert_same(rank, reference.group_rank(groups.index))
        assert_same(groups.rank, rank)  # the kernels take what the portable form has grouped


def test_a_block_holds_for_its_own_thread_and_ends_on_an_error():
    elsewhere = []
    with pytest.raises(KeyError), portable():  # noqa: PT012
        with portable():
            assert not uses_kernels()
        thread = threading.Thread(target=lambda: elsewhere.append(uses_kernels()))
        thread.start()
        thread.join()
        assert not uses_kernels()
        raise KeyError
    assert elsewhere == [uses_kernels()] == [True]
    assert not uses_kernels(portable()(scatter))


def test_no_call_reaches_c(monkeypatch, device):
    monkeypatch.delattr("scatterops._runtime.ffi._context")
    with portable():
        results = [model(scatterops, *inputs(device)) for model in MODELS.values()]
    assert all(result.device.type == device.type for result in results)


def test_the_compiler_notices_a_block():
    graphs = []

    def backend(graph, _):
        graphs.append("ops.scatterops" in graph.code)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(lambda *given: scatter(*given, 0, 5), backend=backend, fullgraph=True)
    src, ids, _ = inputs("cpu")
    with portable():
        inside = compiled(src, ids)
    assert_close(inside, compiled(src, ids))
    assert graphs == [False, True]


# ---- Shipped ----


def sized_inputs(device, length, size):
    """The size is that of a tensor, so that a shipped program must follow it."""
    src, ids, size = inputs(device, length, size)
    return src.float(), ids, src.new_zeros(size).float()


def assert_ships(ship, model, examples, *others):
    """`model` takes `scatterops` or its reference, and then tensors."""
    run = ship(partial(model, scatterops), examples)
    for given in others:
        want = shipping.Module(partial(model, reference))(*given)
        assert_close(run(*given), want, rtol=1e-4, atol=1e-4, equal_nan=True)


@each_way
@each_model
def test_every_operation_at_other_sizes(ship, model):
    def sized(ops, src, ids, table):
        return model(ops, src, ids, table.shape[0])

    arguments = ship, sized, sized_inputs("cpu", 11, 5), sized_inputs("cpu", 29, 8)
    if ship is shipping.onnx_by_tracing and model is MODELS["into_a_view"]:
        with pytest.raises(RuntimeError, match="scatter_: the target is a view"):
            assert_ships(*arguments)
    else:
        assert_ships(*arguments)


@pytest.mark.parametrize(
    "ship",
    [
        pytest.param(shipping.traced, marks=needs_torchscript),
        partial(shipping.exported, strict=True),
    ],
    ids=["traced", "strictly_exported"],
)
def test_all_operations_on_either_device(ship, device):
    def model(ops, src, ids, table):
        return [one(ops, src, ids, 8) for one in MODELS.values()]

    assert_ships(ship, model, sized_inputs(device, 11, 5), sized_inputs(device, 29, 8))


def by_index(ops, src, ids):
    return [
        ops.scatter(src, ids),
        ops.scatter(src, ids, 0, ids.max() + 3 if ops is scatterops else int(ids.max()) + 3),
        ops.scatter_softmax(src, ops.Groups(ids)),
        ops.to_padded(src, ids),
        ops.Groups.from_counts(ops.bincount(ids)).index,
        ops.Groups.from_keys(ids).keys,
    ]


def by_points(ops, src, ids):
    return [*ops.voxelize(src, GRID, 2, 30), ops.points_to_voxels(src, ops.voxel_coords(src, GRID))]


@each_way
@pytest.mark.parametrize("model", [by_index, by_points])
def test_sizes_from_the_data(ship, model):
    if ship is shipping.exported and torch.__version__ < "2.9":
        pytest.skip("its export asks whether the size is 0")
    examples, other = (sized_inputs("cpu", *shape)[:2] for shape in ((11, 5), (90, 9)))
    outside = other[0] + 99, other[1].clamp(max=-1)  # no groups and no voxels
    assert_ships(ship, model, examples, other, *[outside] * (ship is not shipping.exported))


@each_way
def test_special_values_and_no_entries(ship):
    def model(ops, src, ids):
        names = ("min", "max", "softmax", "log_softmax", "logsumexp", "std")
        return [
            *(getattr(ops, f"scatter_{name}")(src, ids, 0, 9) for name in names),
            *(ops.scatter(src, ids, 0, 9, reduce) for reduce in REDUCTIONS),
            ops.histogram(src, 4),
            ops.group_rank(ids),
        ]

    groups = [[2, 2, 1, 1], [1, NAN, NAN], [-INF, -INF], [INF, 1], [-INF, 3], [1e30, -1e30]]
    groups += [[1e6, 1e6 + 1, 1e6 + 3], [5], [NAN]]
    src = torch.tensor([value for group in groups for value in group])
    ids = torch.tensor([at for at, group in enumerate(groups) for _ in group])
    ids[-1] = -1
    assert_ships(ship, model, (torch.randn(5), torch.arange(5)), (src, ids), (src[:0], ids[:0]))


@each_way
@pytest.mark.parametrize("dtype", [torch.half, torch.int32, torch.bool])
def test_other_dtypes(ship, dtype):
    def model(ops, src, ids):
        return [
            *(ops.scatter(src, ids, 0, 4, reduce) for reduce in REDUCTIONS),
            ops.scatter_min(src, ids, 0, 4),
            ops.to_padded(ops.gather(src, ids), ids, 4, 2),
            ops.scatter_nd(src, ids[:, None], src, "add"),
        ]

    given = [(torch.randint(-2, 3, (n, 2)).to(dtype), torch.randint(-1, 3, (n,))) for n in (5, 7)]
    assert_ships(ship, model, *given)


@each_way
def test_integer_means_keep_their_digits(ship):
    src, ids = torch.tensor([[2**60 + 1, 2**60 + 4, -(2**40), -3], [0, 0, 1, 1]])
    run = ship(lambda src, ids: scatter(src, ids, 0, 2, "mean"), (src // 9, ids))
    assert run(src, ids)[0].tolist() == [2**60 + 2, -(2**39) - 2]


@each_way
def test_float64_grids_keep_their_digits(ship):
    grid = scatterops.VoxelGrid((0.1, 1, 1), (4_649_776.3, 0, 0, 4_649_786.3, 1, 1))
    points = torch.tensor([[4_649_776.35, 0, 0], [4_649_786.25, 0, 0]], dtype=torch.float64)
    (coords,) = ship(lambda points: scatterops.voxel_coords(points, grid), (points * 2,))(points)
    assert coords[:, 2].tolist() == [0, 99]


@needs_torchscript
def test_an_opset_that_cannot_sum_is_refused():
    module = shipping.Module(lambda src, ids: scatter(src, ids, 0, 5))
    with pytest.raises(RuntimeError, match="needs an opset_version of 16"):
        torch.onnx.export(module, inputs("cpu")[:2], io.BytesIO(), dynamo=False, opset_version=13)


@each_way
def test_an_expanded_example_does_not_stand_for_all_indices(ship):
    def model(ops, data, indices):
        return ops.gather_elements(data, indices)

    data, indices = torch.randn(4, 3), torch.randint(4, (6, 3))
    assert_ships(ship, model, (data, indices[:5, :1].expand(5, 3)), (data, indices))


@each_onnx_exporter
def test_the_onnx_operations_export_as_their_own_nodes(dynamo):
    def model(data, indices):
        data = scatterops.scatter_nd(data, indices, scatterops.gather_nd(data, indices), "add")
        updates = scatterops.gather_elements(data, indices)
        return scatterops.scatter_elements(data, indices, updates, 0, "max")

    file = shipping.onnx_file(model, (torch.randn(4, 3), torch.randint(3, (5, 2))), dynamo)
    nodes = [node.op_type for node in pytest.importorskip("onnx").load_from_string(file).graph.node]
    wanted = ["GatherND", "ScatterND", "GatherElements", "ScatterElements"]
    assert [name for name in nodes if name not in ("Cast", "Identity")] == wanted


@needs_torchscript
def test_what_cannot_be_traced_or_scripted_says_so():
    with pytest.raises(TypeError, match="histogram: range holds tensors"):
        torch.jit.trace(lambda x: scatterops.histogram(x, 2, (x.min(), x.max())), torch.randn(5))

    def model(src: torch.Tensor, ids: torch.Tensor):
        return scatter(src, ids)

    with pytest.raises(RuntimeError, match="scatter: TorchScript cannot compile it"):
        torch.jit.script(model)


@needs_torchscript
def test_dropout_is_refused_by_the_exporter_that_traces():
    def model(x, ids):
        return scatterops.dot_attention(x, x, x, scatterops.Edges(ids, ids, 3), dropout=0.5)

    with pytest.raises(RuntimeError, match=r"dot_attention: .* cannot export dropout"):
        shipping.onnx_by_tracing(model, (torch.randn(3, 1, 2), torch.arange(3)))


@needs_torchscript
def test_a_trace_keeps_groups_that_the_kernels_made():
    src, ids, size = inputs("cpu")
    groups = Groups(ids, size)
    (got,) = shipping.traced(lambda src: scatter(src, groups, reduce="mean"), (src * 2,))(src)
    assert_close(got, reference.scatter(src, ids, 0, size, "mean"))


@needs_torchscript
def test_a_write_to_one_element_is_refused_where_it_would_be_lost():
    def model(src):
        target = src.cos()
        scatterops.copy_many_([target[0]], [src[1]])
        return target

    with pytest.raises(RuntimeError, match="copy_many_: the target is a view"):
        shipping.onnx_by_tracing(model, (torch.randn(3),))
