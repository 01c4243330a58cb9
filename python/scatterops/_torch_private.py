"""Every use of PyTorch's private API."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

# The library that `torch_parallel_for` can be reached through.
EXTENSION_PATH: str = torch._C.__file__


def current_stream(device: int) -> int:
    """As `torch.cuda.current_stream(device).cuda_stream`, which is many times slower."""
    return torch._C._cuda_getCurrentRawStream(device)


def is_lazy_zero(tensor: Tensor) -> bool:
    """Some of PyTorch's gradients are zeros with no memory behind them."""
    return tensor._is_zerotensor()


def share_storage(a: Tensor, b: Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass handles its own operations, so that its memory means nothing to us."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def active_transform() -> str | None:
    """What is watching PyTorch's operations now, and would miss a call on raw pointers."""
    if torch._C._are_functorch_transforms_active():
        return "torch.func"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if torch._C._len_torch_dispatch_stack():
        return "torch.export or another dispatch mode"
    if torch._C._get_tracing_state():
        return "torch.jit.trace"
    return None
