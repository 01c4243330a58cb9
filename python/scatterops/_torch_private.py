"""Every use of PyTorch's private API."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.fx._pytree import register_pytree_flatten_spec
from torch.utils import _pytree

Constant = TypeVar("Constant", bound=Callable[..., Any])

# The library that `torch_parallel_for` can be reached through.
EXTENSION_PATH: str = _C.__file__

# An autograd.Function that may be applied from within the dispatcher. Like the derivative of a
# built-in operator, it serves one level of `torch.func` and leaves the others to the dispatcher.
Function: Any = torch.autograd.function._SingleLevelFunction
allow_function_in_transform = enable_single_level_autograd_function
set_forward_mode = forward_ad._set_fwd_grad_enabled
in_transform = _C._are_functorch_transforms_active


# As `torch.cuda.current_stream(device).cuda_stream`, which is many times slower. A PyTorch without
# CUDA has none.
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)


def share_storage(a: Tensor, b: Tensor) -> bool:
    return bool(_C._is_alias_of(a, b))  # type: ignore[attr-defined]


def is_watched() -> bool:
    """Whether a compiler, tracer, mode or transform would miss a call on raw pointers."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or forward_ad._current_level >= 0
        or _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
    )


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def has_tangent(tensor: Tensor) -> bool:
    return in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None


def tensor_positions(operator: Any) -> tuple[int, ...]:
    arguments = enumerate(operator._schema.arguments)
    return tuple(at for at, argument in arguments if "Tensor" in str(argument.type))


def below_autograd(operator: Any, keys: Any) -> Callable[..., Any]:
    """The rest of a dispatch. An autograd.Function turns off the modes that outer transforms
    need, so this puts them back."""
    reverse, forward = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()

    def run(*arguments: Any) -> Any:
        with (
            torch.set_grad_enabled(reverse),
            set_forward_mode(forward),
            _C._AutoDispatchBelowAutograd(),
        ):
            return operator.redispatch(keys & _C._after_autograd_keyset, *arguments)

    return run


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


def _stored_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def register_container(cls: type, fields: tuple[str, ...], rebuild: Callable[..., Any]) -> None:
    """Lets `torch.export` and `torch.func` see the tensors in some fields of a class."""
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
