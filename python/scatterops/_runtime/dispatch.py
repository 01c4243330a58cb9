"""The one route from a public function to its kernel.

In eager mode a call goes straight to the kernel, through one autograd node if it needs a gradient.
Only when PyTorch must see it, as a compiler or a tensor subclass must, does it go through the
dispatcher, as the operator `torch.ops.scatterops.<name>`. Where the result must not depend on
scatterops, the operator's portable form takes its place.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from scatterops._runtime import batching, torch_private
from scatterops._runtime.autograd import dense
from scatterops._runtime.index import Index, index_of, tensors_of
from scatterops._runtime.portable import is_portable
from scatterops._runtime.torch_private import is_traced

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

PLAIN_CLASSES = (Tensor, torch.nn.Parameter)
_LIBRARY = torch.library.Library("scatterops", "DEF")

# A view of a storage that has been resized to 0, as FSDP does, has its offset as its address. No
# offset is this large, so one comparison clears most tensors.
LARGEST_OFFSET = 2**40

# In place of the portable form of an operator that only derivatives call. Autograd differentiates
# portable forms by itself.
GRADIENT_ONLY = None


def _has_memory(tensor: Tensor) -> bool:
    if tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize:
        return True
    return tensor.numel() == 0 and not tensor.is_meta


def is_plain(tensor: Tensor) -> bool:
    """Whether C can read its values: it is no subclass, wrapper, lazy zero or meta tensor."""
    try:
        return type(tensor) in PLAIN_CLASSES and (
            tensor.data_ptr() > LARGEST_OFFSET or _has_memory(tensor)
        )
    except RuntimeError:
        return False


def is_dense(tensor: Any) -> bool:
    """Whether it is a plain tensor whose elements follow each other from an aligned address."""
    try:
        return (
            type(tensor) in PLAIN_CLASSES
            and (address := tensor.data_ptr()) > LARGEST_OFFSET
            and not (address % 8 or tensor.is_neg() or tensor.is_nested)
            and tensor.is_contiguous()
        )
    except RuntimeError:  # a sparse tensor, or a wrapper
        return False


def needs_dispatcher(*tensors: Tensor) -> bool:
    """Whether PyTorch must see a call on these tensors."""
    return is_traced() or not all(map(is_plain, tensors))


def has_derivative(tensor: Tensor) -> bool:
    """Whether autograd follows it, in reverse or in forward mode."""
    return (tensor.requires_grad and is_grad_enabled()) or (
        torch_private.in_forward_mode() and forward_ad.unpack_dual(tensor).tangent is not None
    )


class Operator(Protocol[P, R]):
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def kernel(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def derivative(self, rule: Any) -> Any:
        """Decorates a `Function` or a function, which is called as `rule(run, *arguments)` when an
        argument has a derivative. `run(*arguments)` computes the result without recording it."""


def operator(
    schema: str,
    portable: Callable[..., Any] | None,
    batch: batching.Rule = batching.one_by_one,
    *,
    breaks_graph: bool = False,
) -> Callable[[Callable[P, R]], Operator[P, R]]:
    """Decorates a kernel: registers it as an operator, and replaces it by the route to it.

    The kernel returns new, contiguous tensors. It is also the fake kernel: for tensors that are
    `is_fake`, it returns its results without calling C. `portable` takes the same arguments, and
    computes the same results by ATen operators. `batch` is the rule for `torch.vmap`.
    `breaks_graph` says that the size of a result may depend on the data. `torch.compile` then calls
    the operator between two graphs, and must be kept from tracing its kernel.

    A schema cannot hold a record. So a parameter that is annotated as an `Index` or a named tuple
    stands for one argument of the schema for each of its fields. Only `batch` sees that flat form.
    """
    return lambda kernel: _define(schema, kernel, portable, batch, breaks_graph)


def _define(
    schema: str, kernel: Callable[..., Any], portable: Any, batch: batching.Rule, breaks_graph: bool
) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    registered = getattr(torch.ops.scatterops, name).default
    parameters = inspect.signature(kernel, eval_str=True).parameters.values()
    kinds = [one.annotation for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD]
    # The parameters that hold tensors. Of a `CSR` or a `Graph`, only `offsets` is tested.
    tensor_positions = [
        at
        for at, kind in enumerate(kinds)
        if kind in (Tensor, Tensor | None, Index, Sequence[Tensor]) or hasattr(kind, "offsets")
    ]
    index_position = kinds.index(Index) if Index in kinds else None
    differentiate: Callable[..., Any] | None = None

    def flatten(arguments: Sequence[Any]) -> list[Any]:
        flat: list[Any] = []
        for at, value in enumerate(arguments):
            flat += [*tensors_of(value)] if at == index_position else _leaves(value)
        return flat

    def unflatten(flat: Sequence[Any]) -> list[Any]:
        values = iter(flat)
        return [_read(kind, values) for kind in kinds]

    def route(*arguments: Any) -> Any:
        # This is `needs_dispatcher`, in the same pass over the tensors as the test for gradients.
        if is_traced():
            if portable is not GRADIENT_ONLY and is_portable():
                return portable(*arguments)
            return registered(*flatten(arguments))
        requires_grad, grad_enabled = False, is_grad_enabled()
        for at in tensor_positions:
            tensor = arguments[at]
            if tensor is None:
                continue
            if isinstance(tensor, tuple):
                tensor = tensor.offsets  # type: ignore[attr-defined]
            try:
                has_memory = type(tensor) is Tensor and tensor.data_ptr() > LARGEST_OFFSET
            except RuntimeError:
                has_memory = False
            if not (has_memory or is_plain(tensor)):
                return registered(*flatten(arguments))
            if grad_enabled and tensor.requires_grad:
                requires_grad = True
        if requires_grad and differentiate is not None:
            return differentiate(kernel, *arguments)
        return kernel(*arguments)

    def at_autograd(keys: Any, *flat: Any) -> Any:
        run = torch_private.below_autograd(registered, keys)
        tensors = [value for value in flat if isinstance(value, Tensor)]
        if differentiate is None or not any(map(has_derivative, tensors)):
            return run(*flat)
        with torch_private.allow_function_in_transform():
            return differentiate(lambda *arguments: run(*flatten(arguments)), *unflatten(flat))

    def at_backend(*flat: Any) -> Any:
        for value in flat:
            for tensor in value if type(value) is list else (value,):
                if isinstance(tensor, Tensor) and not (
                    tensor.data_ptr() > LARGEST_OFFSET or _has_memory(tensor)
                ):
                    raise ValueError(
                        f"{name}: a tensor of shape {list(tensor.shape)} has no memory, as its "
                        "storage has been resized to 0"
                    )
        return kernel(
            *[one.checked() if hasattr(one, "checked") else one for one in unflatten(flat)]
        )

    def derivative(rule: Any) -> Any:
        nonlocal differentiate
        differentiate = getattr(rule, "apply", rule)
        return rule

    hidden = torch_private.never_compiled if breaks_graph else lambda function: function
    _LIBRARY.impl(name, hidden(at_backend), "CPU")
    _LIBRARY.impl(name, hidden(at_backend), "CUDA")
    _LIBRARY.impl(name, hidden(at_autograd), "Autograd", with_keyset=True)
    torch.library.register_fake(registered, lambda *flat: kernel(*unflatten(flat)), lib=_LIBRARY)
    torch.library.register_vmap(registered, functools.partial(batch, registered), lib=_LIBRARY)
    vars(route).update(kernel=kernel, derivative=derivative)
    return route


def composite_operator(schema: str, function: Callable[..., Any]) -> None:
    """Registers an operator that only calls others, and so has their derivatives."""
    _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return [dense(value)]
    if type(value) in (tuple, torch.Size) or not isinstance(value, tuple):
        return [value]
    return [leaf for field in value for leaf in _leaves(field)]


def _read(kind: Any, values: Iterator[Any]) -> Any:
    """Takes the values of one parameter from the flat arguments."""
    if hasattr(kind, "_fields"):
        return kind(*[_read(field, values) for field in kind.__annotations__.values()])
    return index_of(*[next(values) for _ in range(4)]) if kind is Index else next(values)
