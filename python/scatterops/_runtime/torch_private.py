"""Every use of PyTorch's private API."""

import functools
import os
import traceback
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx._pytree import register_pytree_flatten_spec
from torch.nn.modules import module as _module
from torch.utils import _pytree

from scatterops._capi import ffi, lib
from scatterops._runtime.portable import this_thread

Constant = TypeVar("Constant", bound=Callable[..., Any])


def c_function(name: str) -> Any:
    """The address of a function of PyTorch's C ABI, or null if this release lacks it."""
    handle = lib.dlopen(os.fsencode(_C.__file__), os.RTLD_NOLOAD | os.RTLD_NOW)
    return lib.dlsym(handle, name.encode())


# ---- Faster forms of public functions. A PyTorch without CUDA lacks the first two. ----

current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
_current_device: Any = getattr(_C, "_cuda_getDevice", None)
deterministic_algorithms_enabled = _C._get_deterministic_algorithms
share_storage: Any = _C._is_alias_of  # type: ignore[attr-defined]
increment_versions: Any = _C._increment_version  # type: ignore[attr-defined]

is_view = Tensor._is_view
version_of = attrgetter("_version")  # the number of writes to a tensor and its views

# Inductor's generated code allocates with these, which skip the dispatcher.
_empty_cpu: Any = _C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_empty_cuda: Any = _C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def empty_strided(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: int
) -> Any:
    """`device` is the number of a GPU, or -1 for the CPU. `shape` must not be a `torch.Size`."""
    if device < 0:
        return _empty_cpu(shape, strides, dtype)
    if device == _current_device():
        return _empty_cuda(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def empty_vectors(lengths: Sequence[int], dtype: torch.dtype, device: int) -> tuple[Any, ...]:
    """`empty_strided` for each length, but it looks at the device only once."""
    if device >= 0 and device == _current_device():
        return tuple([_empty_cuda((length,), (1,), dtype) for length in lengths])
    return tuple([empty_strided((length,), (1,), dtype, device) for length in lengths])


@functools.cache
def _data_field_offset() -> int:
    """Where a StorageImpl keeps the address of its data. Looking for it suits every release."""
    storage = torch.UntypedStorage(1, device="cpu")
    words = ffi.unpack(ffi.cast("uintptr_t *", storage._cdata), 8)
    return words.index(storage.data_ptr()) * ffi.sizeof("uintptr_t")  # type: ignore[no-any-return]


impl_address_of = attrgetter("_cdata")  # of a tensor's TensorImpl


def dispatch_keys_offset() -> int | None:
    """Where a TensorImpl keeps its dispatch keys. Looking for them suits every release."""
    tensor = _empty_cpu((1,), (1,), torch.float32)
    words, keys = ffi.cast("uint64_t *", tensor._cdata), _C._dispatch_keys(tensor).raw_repr()
    return next((8 * at for at in range(32) if words[at] == keys), None)


def watch_storages(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """Returns a quick test of whether the tensors' storages are all still where they are now."""
    storages = [tensor.untyped_storage() for tensor in tensors]  # which the test keeps alive
    fields = ffi.new("uintptr_t[]", [one._cdata + _data_field_offset() for one in storages])
    addresses = ffi.new("uintptr_t[]", [one.data_ptr() for one in storages])
    return lambda: bool(lib.hold_addresses(fields, addresses, len(storages)))


# ---- Modes ----

in_transform = _C._are_functorch_transforms_active
in_function_mode = _C._is_torch_function_mode_enabled
_dispatch_modes = _C._len_torch_dispatch_stack
in_jit_trace = _C._is_tracing
_top_saved_tensor_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)


def is_traced() -> Any:
    """Whether a compiler, tracer, mode or transform is active, and must see each operation. So must
    whatever is run in a `portable` block."""
    return (
        is_dynamo_compiling()
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or in_function_mode()
        or in_transform()
        or in_jit_trace()
        or this_thread.open_blocks
    )


def needs_plain_pytorch() -> Any:
    """Whether a model is being exported, or is run under a tracer, a dispatch mode, a transform or
    `portable`. It is false in eager mode and under `torch.compile`."""
    if is_dynamo_compiling():
        return this_thread.open_blocks or _dynamo_is_exporting()
    return _dispatch_modes() or in_transform() or in_jit_trace() or this_thread.open_blocks


_PROXY_MODE = _C._TorchDispatchModeKey.PROXY


def rewrites_calls() -> bool:
    """Whether `make_fx`, a transform or forward mode is active. Other modes only observe a call."""
    return _C._get_dispatch_mode(_PROXY_MODE) is not None or in_transform() or in_forward_mode()


def without_default_device(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `function` outside the mode that `torch.set_default_device` installs, unless another
    function mode is active too."""
    is_alone = _C._len_torch_function_stack() == 1
    if not (is_alone and type(_C._get_function_stack_at(0)).__module__ == "torch.utils._device"):
        return function(*args, **kwargs)
    mode = _C._pop_torch_function_stack()
    try:
        return function(*args, **kwargs)
    finally:
        _C._push_on_torch_function_stack(mode)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def has_hooks(module: Any) -> Any:
    """Whether calling a module runs more than its `forward`."""
    return (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def in_saved_tensor_hooks() -> bool:
    """Whether hooks for saved tensors are active in eager mode, as within a checkpoint."""
    if is_dynamo_compiling():
        return False
    if _top_saved_tensor_hooks:
        return _top_saved_tensor_hooks(True) is not None
    try:  # an older PyTorch tells only by refusing to disable them
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


# ---- Autograd ----

allow_function_in_transform = enable_single_level_autograd_function
_retains_graph: Any = _C._autograd._get_current_graph_task_keep_graph  # type: ignore[attr-defined]


class _FunctionMeta(torch.autograd.function.FunctionMeta):
    def __init__(cls: Any, name: str, bases: Any, attributes: dict[str, Any]) -> None:
        super().__init__(name, bases, attributes)
        cls._backward_cls.apply = _freeing_context(cls.backward)
        if "jvp" in attributes:
            cls.jvp = staticmethod(_in_forward_mode(cls.jvp))


def _freeing_context(backward: Callable[..., Any]) -> Callable[..., Any]:
    """After a backward pass, autograd frees saved tensors but not the attributes of `ctx`. Ours
    hold tensors too, such as a `Groups`' buffers, which a loss that is kept must not keep alive."""

    def apply(ctx: Any, *grads: Any) -> Any:
        attributes = ctx.__dict__
        if "is_freed" in attributes:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved values were "
                "freed; pass retain_graph=True to the first backward pass"
            )
        result = backward(ctx, *grads)
        if not _retains_graph():
            attributes.clear()
            attributes["is_freed"] = True
        return result

    return apply


def _in_forward_mode(jvp: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch runs `jvp` with forward mode off, which would lose the tangents of outer levels."""

    @functools.wraps(jvp)
    def wrapper(*arguments: Any) -> Any:
        with forward_ad._set_fwd_grad_enabled(True):
            return jvp(*arguments)

    return wrapper


class Function(torch.autograd.function._SingleLevelFunction, metaclass=_FunctionMeta):
    """An autograd.Function that may be applied from within the dispatcher. Like the derivative of
    a built-in operator, it serves one level of `torch.func`, and the dispatcher the others."""

    forward: Any
    backward: Any
    jvp: Any
    apply: Any
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def below_autograd(operator: Any, keys: Any) -> Callable[..., Any]:
    """Continues the dispatch of an operator past autograd. An autograd.Function turns off the
    gradient modes that outer transforms need, so the returned function turns them back on."""
    reverse, forward = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()

    def run(*arguments: Any) -> Any:
        with (
            torch.set_grad_enabled(reverse),
            forward_ad._set_fwd_grad_enabled(forward),
            _C._AutoDispatchBelowAutograd(),
        ):
            return operator.redispatch(keys & _C._after_autograd_keyset, *arguments)

    return run


# ---- Sparse gradients ----


@functools.cache
def _empty_coo_tensor(dtype: torch.dtype, device: torch.device) -> Any:
    return torch.empty((0,), dtype=dtype, layout=torch.sparse_coo, device=device)


def coalesced_tensor(indices: Tensor, values: Tensor, shape: torch.Size) -> Any:
    """`torch.sparse_coo_tensor`, without its warning that it does not check the indices."""
    if values.requires_grad:  # the faster way below is not differentiable
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True)
    like = _empty_coo_tensor(values.dtype, values.device)
    return like.new(indices, values, shape)._coalesced_(True)


def coo_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values. The public methods refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def keep_coalesced(leaf: Tensor, indices: Tensor) -> None:
    """Autograd forgets that a gradient is coalesced when it stores it, and then an optimizer would
    sort it again. This marks `leaf.grad` after the backward pass, if it still has these indices.
    """

    def mark() -> None:
        grad = leaf.grad
        if grad is not None and grad.is_sparse and grad._indices().is_set_to(indices):
            grad._coalesced_(True)

    if _C._current_graph_task_id() >= 0:  # compiled autograd runs outside the engine
        torch.autograd.Variable._execution_engine.queue_callback(mark)


def with_sparse_shard(distributed: Any, shard: Tensor) -> Any:
    """Swaps a sparse shard into a dense `DTensor`, as autograd cannot store a sparse one."""
    distributed._local_tensor = shard
    return distributed


# ---- Compilation and export ----


check_at_run_time = torch._check
_HAS_GUARD_OR_FALSE = torch.__version__ >= "2.8"


def never_compiled(function: Any) -> Any:
    """As `torch.compiler.disable`, but the compiler, which is slow to import, waits for a call."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined]


def is_fake(tensor: Tensor) -> bool:
    """Whether a kernel has been given it only to find the shapes of the results."""
    return tensor.is_meta or (type(tensor) is not Tensor and isinstance(tensor, FakeTensor))


def export_pair_by_pair(operator: Any) -> None:
    """For an operator that takes targets and their sources. To decompose an exported program, an
    older PyTorch copies each target on its own, so that of two that overlap only one is kept."""

    def rule(mode: Any, function: Any, types: Any, arguments: Any, options: Any) -> None:
        dsts, srcs, *rest = arguments
        single = [([dst], [src]) for dst, src in zip(dsts, srcs, strict=True)]
        for lists in single if mode.export else [(dsts, srcs)]:
            mode.__torch_dispatch__(function, types, (*lists, *rest), options)

    if torch.__version__ < "2.11":
        torch.library.register_torch_dispatch(operator, FunctionalTensorMode, rule)


def constant_in_graphs(function: Constant) -> Constant:
    """As `torch.compiler.assume_constant_result`, which would import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_in_graphs
def _dynamo_is_exporting() -> bool:
    """`torch.compiler.is_exporting` is absent from PyTorch 2.6, and later ones trace it as True."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().export)


def surely_holds(condition: Any) -> bool:
    """Within `torch.compile`, a condition on sizes; or False if those may depend on the data."""
    if _HAS_GUARD_OR_FALSE:
        return torch.fx.experimental.symbolic_shapes.guard_or_false(condition)
    config = torch._dynamo.config
    return (
        not (config.capture_dynamic_output_shape_ops or config.capture_scalar_outputs) and condition
    )


def in_legacy_load() -> bool:
    """Whether `torch.load` is reading a file that is no zip archive. It fills the tensors of such a
    file only after it has built all objects."""
    loader = torch.serialization._legacy_load.__code__
    return any(frame.f_code is loader for frame, _ in traceback.walk_stack(None))


def _stored_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def register_container(cls: type, fields: tuple[str, ...], rebuild: Callable[..., Any]) -> None:
    """Lets `torch.export` and `torch.func` see the tensors in some fields of a class. Exported
    programs store the names and the structure of those fields."""
    _pytree.register_pytree_node(
        cls,
        lambda value: ([getattr(value, field) for field in fields], None),
        lambda children, _: rebuild(*children),
        serialized_type_name=_stored_name(cls),
        flatten_with_keys_fn=lambda value: (
            [(_pytree.GetAttrKey(field), getattr(value, field)) for field in fields],
            None,
        ),
    )
    register_pytree_flatten_spec(cls, lambda value, _: [getattr(value, field) for field in fields])


def register_named_tuple(cls: Any) -> None:
    """Lets `torch.export` save a program that returns one."""
    _pytree._register_namedtuple(cls, serialized_type_name=_stored_name(cls))
