"""Wall time: the host's clock over a loop of calls, with one wait for the device at its end."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch

ROUNDS = 9
MOST_CALLS = 200  # in one loop
LOOP_SECONDS = 0.03  # slower calls get shorter loops, of about this duration


def _loop(function: Callable[[], object], calls: int, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / calls


def wall_microseconds(
    functions: Mapping[str, Callable[[], object]],
    device: torch.device,
    settings: Mapping[str, Callable[[], AbstractContextManager]] | None = None,
    loop_seconds: float = LOOP_SECONDS,
) -> dict[str, float]:
    """The median time of a call of each function. They take turns, as the host's speed drifts.

    A function that has an entry in `settings` runs within that context.
    """
    calls, times = {}, {name: [] for name in functions}
    for _ in range(ROUNDS):
        for name, function in functions.items():
            with (settings or {}).get(name, nullcontext)():
                if name not in calls:  # warm up, and choose the length of its loop
                    estimate = min(_loop(function, 1, device) for _ in range(3))
                    calls[name] = min(max(int(loop_seconds / estimate), 2), MOST_CALLS)
                times[name].append(_loop(function, calls[name], device))
    return {name: statistics.median(seconds) * 1e6 for name, seconds in times.items()}
