"""Optimizers that update only the rows of a table that have a gradient.

They have the arguments, formulas and `state_dict`s of their namesakes in `torch.optim`, and take
dense gradients too. A parameter of a half type has float32 state, and is rounded stochastically.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from scatterops._ops import optimizers
from scatterops._ops.optimizers import Step
from scatterops._runtime import checks, shards
from scatterops._runtime.dispatch import is_plain
from scatterops._runtime.portable import is_portable
from scatterops._runtime.torch_private import increment_versions, is_traced, never_compiled

__all__ = ["SGD", "Adagrad", "SparseAdam"]

_Group = dict[str, Any]
_State = dict[str, Any]

# These would change rows that have no gradient, or need a gradient of the step itself.
_UNSUPPORTED = ("momentum", "dampening", "nesterov", "weight_decay", "differentiable")
_NOT_NEGATIVE = ("lr", "lr_decay", "eps", "initial_accumulator_value")


class _RowOptimizer(torch.optim.Optimizer):
    # `GradScaler` then leaves the division by its scale to `step`, which does that in float32. It
    # would refuse to divide a float16 gradient itself.
    _step_supports_amp_scaling = True
    _STATE_NAMES: ClassVar[tuple[str, ...]] = ()  # of the state that has a row for each row

    def _next_step(self, group: _Group, state: _State, parameter: Tensor, factor: float) -> Step:
        """Starts the state if it is empty. `factor` multiplies the gradient."""
        raise NotImplementedError

    def _depends_on_step_number(self, group: _Group) -> bool:
        return False

    def add_param_group(self, param_group: _Group) -> None:
        if isinstance(param_group, dict):
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)

    @never_compiled  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns the result of `closure`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scale = vars(self).get("grad_scale")
        if vars(self).get("found_inf"):
            return loss
        factor = 1 if scale is None else 1 / float(scale)
        with torch.no_grad():
            # All is checked first, so that an error leaves every parameter as it was.
            for group, parameter, table in self._checked_parameters():
                state = self.state[parameter] if self._STATE_NAMES else {}
                grad_factor = -factor if group["maximize"] else factor
                step = self._next_step(group, state, parameter, grad_factor)
                optimizers.take_step(type(self).__name__, table, shards.local(parameter.grad), step)
                if table is not parameter:
                    increment_versions((parameter,))
                if state:
                    state["step"] += 1
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in `torch.optim`, which however would round the state to a half parameter's dtype."""
        saved_groups, states = state_dict["param_groups"], {}
        groups = [own | saved for own, saved in zip(self.param_groups, saved_groups, strict=False)]
        for own, group in zip(self.param_groups, groups, strict=False):
            self._check_group(group)
            for parameter, key in zip(own["params"], group["params"], strict=False):
                states[parameter] = state_dict["state"].get(key, {})
                self._check_state(group, states[parameter], parameter)
        super().load_state_dict(state_dict)
        for loaded, group in zip(self.param_groups, groups, strict=True):
            loaded |= group | loaded  # `torch.optim` saves no `rowwise`
        for parameter, state in states.items():
            dtype = checks.accumulator(parameter.dtype)
            for name in self._STATE_NAMES if state and dtype != parameter.dtype else ():
                self.state[parameter][name] = state[name].to(parameter.device, dtype)

    # ---- Checks ----

    def _check_group(self, group: _Group) -> None:
        name = type(self).__name__
        for key in _UNSUPPORTED:
            if group.get(key):
                raise ValueError(
                    f"{name}: {key} is {group[key]}, but scatterops.optim does not support it; use "
                    "torch.optim for the parameters that need it"
                )
        for key in _NOT_NEGATIVE:
            value = group.get(key, 0.0)
            if type(value) in (float, int) and 0 <= value < math.inf:
                continue
            value = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
            if not 0 <= checks.real(name, key, value) < math.inf:
                raise ValueError(f"{name}: {key} is {value}, but needs to be finite and 0 or more")
        if "betas" in group and not all(
            0 <= beta < 1 for beta in checks.reals(name, "betas", group["betas"], 2)
        ):
            raise ValueError(f"{name}: betas is {group['betas']}, but each needs to be in [0, 1)")

    def _check_state(self, group: _Group, state: _State, parameter: Tensor) -> None:
        shape = parameter.shape[:1] if group.get("rowwise") else parameter.shape
        for key in self._STATE_NAMES if state else ():
            if key not in state or state[key].shape != shape:
                got = f"has shape {list(state[key].shape)}" if key in state else "is missing"
                option = f" with rowwise={group['rowwise']}" if "rowwise" in group else ""
                raise ValueError(
                    f"{type(self).__name__}: the state {key!r} {got}, but needs shape "
                    f"{list(shape)}{option}"
                )

    def _checked_parameters(self) -> list[tuple[_Group, Tensor, Tensor]]:
        """(group, parameter, local shard) for each parameter with a gradient."""
        if is_traced() and is_portable():
            raise RuntimeError(f"{type(self).__name__}: it has no portable form; use torch.optim")
        found = []
        for group in self.param_groups:
            self._check_group(group)  # a scheduler may have changed it
            for parameter in group["params"]:
                if parameter.grad is not None:
                    table = shards.local(parameter)
                    self._check_parameter(group, parameter, table)
                    found.append((group, parameter, table))
        return found

    def _check_parameter(self, group: _Group, parameter: Any, table: Tensor) -> None:
        name, state = type(self).__name__, self.state.get(parameter)
        checks.float_type(name, "a parameter", checks.tensor(name, "a parameter", table))
        if not is_plain(table):
            raise TypeError(
                f"{name}: a parameter is a subclass or has no storage, but needs to be a plain "
                "tensor or a DTensor"
            )
        if table is not parameter and not (
            parameter.placements == parameter.grad.placements
            and all(one.is_shard(0) or one.is_replicate() for one in parameter.placements)
        ):
            raise ValueError(
                f"{name}: a DTensor is placed as {parameter.placements} and its gradient as "
                f"{parameter.grad.placements}, but both need the same, Shard(0) or Replicate()"
            )
        if state:
            self._check_state(group, state, parameter)
            for key in self._STATE_NAMES:
                given, dtype = shards.local(state[key]), checks.accumulator(table.dtype)
                if given.dtype != dtype or given.device != table.device:
                    raise ValueError(
                        f"{name}: the state {key!r} is {given.dtype} on {given.device}, but needs "
                        f"to be {dtype} on {table.device}; make the optimizer after moving a model"
                    )
        if table.is_cuda and self._depends_on_step_number(group):  # noqa: SIM102
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    f"{name}: its rate depends on the number of the step, which a CUDA graph would "
                    "freeze; call step() outside the graph"
                )


def _new_state(parameter: Tensor, value: float, rowwise: bool = False) -> Tensor:
    table = shards.local(parameter.detach())
    shape = table.shape[:1] if rowwise else table.shape
    dtype = checks.accumulator(table.dtype)
    return shards.like(parameter, table.new_full(shape, value, dtype=dtype))  # type: ignore[no-any-return]


class SGD(_RowOptimizer):
    """`torch.optim.SGD`, without momentum and weight decay. `foreach` and `fused` are ignored."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults)

    def _next_step(self, group: _Group, state: _State, parameter: Tensor, factor: float) -> Step:
        return Step(optimizers.SGD, grad_factor=factor, lr=float(group["lr"]))


class Adagrad(_RowOptimizer):
    """`torch.optim.Adagrad`, without weight decay. `foreach` and `fused` are ignored.

    With `rowwise`, the state is one number for each row, which adds up the means of that row's
    squared gradients.
    """

    _STATE_NAMES = ("sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        rowwise: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
            "rowwise": checks.flag("Adagrad", "rowwise", rowwise),
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: _Group) -> None:
        super().add_param_group(param_group)
        for parameter in param_group["params"]:
            self._start(param_group, self.state[parameter], parameter)

    def share_memory(self) -> None:
        """Moves the sums to shared memory, for training in several processes without locks."""
        for state in self.state.values():
            state["sum"].share_memory_()

    def _start(self, group: _Group, state: _State, parameter: Tensor) -> None:
        state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        state["sum"] = _new_state(parameter, group["initial_accumulator_value"], group["rowwise"])

    def _next_step(self, group: _Group, state: _State, parameter: Tensor, factor: float) -> Step:
        if not state:
            self._start(group, state, parameter)
        return Step(
            optimizers.ROWWISE_ADAGRAD if group["rowwise"] else optimizers.ADAGRAD,
            squares=shards.local(state["sum"]),
            number=int(state["step"]) + 1,
            grad_factor=factor,
            lr=float(group["lr"]),
            eps=group["eps"],
            lr_decay=group["lr_decay"],
        )

    def _depends_on_step_number(self, group: _Group) -> bool:
        return bool(group["lr_decay"])


class SparseAdam(_RowOptimizer):
    """`torch.optim.SparseAdam`: a row's moments change only in steps where it has a gradient."""

    _STATE_NAMES = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize})

    def _next_step(self, group: _Group, state: _State, parameter: Tensor, factor: float) -> Step:
        if not state:
            state |= {"step": 0, **{key: _new_state(parameter, 0) for key in self._STATE_NAMES}}
        beta1, beta2 = group["betas"]
        return Step(
            optimizers.ADAM,
            squares=shards.local(state["exp_avg_sq"]),
            means=shards.local(state["exp_avg"]),
            number=int(state["step"]) + 1,
            grad_factor=factor,
            lr=float(group["lr"]),
            eps=group["eps"],
            beta1=beta1,
            beta2=beta2,
        )

    def _depends_on_step_number(self, group: _Group) -> bool:
        return True
