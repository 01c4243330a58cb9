"""Puts the adapters in place of the layers' `forward`, and says which layers they serve."""

import functools
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch_geometric.nn import MessagePassing

from scatterops import portable
from scatterops.compat._pyg_layers import aggregating, attending, cache, normalizing, refusals
from scatterops.compat._pyg_layers.calls import Adapter
from scatterops.compat._pyg_layers.versions import is_known

ADAPTERS: list[Adapter] = [*aggregating.ADAPTERS, *normalizing.ADAPTERS, *attending.ADAPTERS]
FUSED = "fused"

_patched: list[tuple[type, str, Any]] = []  # each class, the method's name, and its own method
_verdicts: dict[int, str] | None = None  # by the id() of a layer, while `report` calls a model


def _run(adapter: Adapter, original: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    try:
        call = adapter.read(layer, *args, **kwargs)
    except TypeError:  # PyG's own error names the layer
        reason: str | None = "it does not take these arguments"
    else:
        # A small graph is left to the compiler's kernels. PyG's own code leads there, unless it
        # replaces self loops, which breaks the graph. Then ours does, as plain PyTorch operators.
        # This is settled first, as each further check adds guards to every compiled step.
        is_small = is_dynamo_compiling() and refusals.is_small_for_compiler(adapter, layer, call)
        if is_small and not adapter.replaces_loops(layer):
            return original(layer, *args, **kwargs)
        reason = refusals.of_call(adapter, layer, call)
    if _verdicts is not None and _verdicts.get(id(layer), FUSED) == FUSED:
        _verdicts[id(layer)] = reason or FUSED
    if reason:
        return original(layer, *args, **kwargs)
    if not is_small:
        return adapter.forward(layer, call)
    with portable():
        return adapter.forward(layer, call)


@functools.cache  # so that a compiled model's guards still hold when the patch is applied again
def _fused_forward(adapter: Adapter, original: Any) -> Callable[..., Any]:
    """TorchScript reads a method's source through `__wrapped__`, but looks up the names there in
    the method's own globals. With those of PyG's module, it compiles PyG's own code."""
    run = _run

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return run(adapter, original, self, args, kwargs)

    # `torch.compile` limits its recompilations for each code object, so layers share none.
    code = forward.__code__.replace(co_name=f"fused_{adapter.layer_class.__name__}")
    in_pyg = FunctionType(code, original.__globals__, closure=forward.__closure__)
    return functools.update_wrapper(in_pyg, original)


def _clearing_cache(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        cache.clear()
        return method(*args, **kwargs)

    return wrapper


def _replace(owner: type, name: str, wrap: Callable[[Any], Any]) -> None:
    original = vars(owner)[name]
    _patched.append((owner, name, original))
    setattr(owner, name, wrap(original))


def patch() -> None:
    unknown = [one.layer_class.__name__ for one in ADAPTERS if not is_known(one.layer_class)]
    for adapter in ADAPTERS:
        if adapter.layer_class.__name__ not in unknown:
            refusals.known_steps[adapter.layer_class] = refusals.steps_of(adapter.layer_class)
            _replace(adapter.layer_class, "forward", functools.partial(_fused_forward, adapter))
    # A CUDA graph must group the edges anew in each replay, and what it groups while it is captured
    # is not computed yet. A replay may also write to any edge_index, unseen by PyTorch.
    for name in ("capture_begin", "capture_end", "replay"):
        _replace(torch.cuda.CUDAGraph, name, _clearing_cache)
    if unknown:
        warnings.warn(
            f"patch_pyg: not fusing {', '.join(unknown)}, as scatterops does not know their code "
            "in this installation of PyG",
            stacklevel=3,
        )


def unpatch() -> None:
    while _patched:
        setattr(*_patched.pop())
    cache.set_enabled(True)


# ---- Which layers are fused ----


def _verdict_without_call(layer: Any) -> str:
    adapter = next((one for one in ADAPTERS if isinstance(layer, one.layer_class)), None)
    if adapter is None:
        return f"{type(layer).__name__} has no fused form"
    if not _patched:
        return "patch_pyg() is not in effect"
    if not any(owner is adapter.layer_class for owner, _, _ in _patched):
        return f"the code of this {adapter.layer_class.__name__} is not one that scatterops knows"
    return refusals.of_layer(adapter, layer) or FUSED


def report(model: torch.nn.Module, args: Any, kwargs: Any) -> dict[str, str]:
    global _verdicts
    layers = {name: one for name, one in model.named_modules() if isinstance(one, MessagePassing)}
    verdicts = {name: _verdict_without_call(layer) for name, layer in layers.items()}
    seen: dict[int, str] = {}
    if args or kwargs:
        _verdicts = seen
        try:
            with torch.compiler.set_stance("force_eager"):
                model(*args, **kwargs)
        finally:
            _verdicts = None
    for name, layer in layers.items():
        if verdicts[name] != FUSED or id(layer) in seen:
            verdicts[name] = seen.get(id(layer), verdicts[name])
        elif args or kwargs:
            verdicts[name] = "the model did not call PyG's forward of it"
        elif not hasattr(layer.forward, "__wrapped__"):
            verdicts[name] = "it has a forward of its own; pass inputs to see if that calls PyG's"
    return verdicts
