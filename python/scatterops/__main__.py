"""Prints the build and the device, then checks and times a small workload beside PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

import scatterops
from scatterops._debug.timing import median_microseconds

WIDTH = 64

Comparison = tuple[Callable[[], Tensor], Callable[[], Tensor]]


def _comparisons(length: int, size: int, device: torch.device) -> dict[str, Comparison]:
    torch.manual_seed(0)
    # Small integers, whose sums are exact in any order.
    src = torch.randint(-8, 9, (length, WIDTH), dtype=torch.float32, device=device)
    table = src[:size]
    uniform = torch.randint(size, (length,), device=device)
    hot = (size ** torch.rand(length, device=device)).long() - 1
    groups = scatterops.Groups(hot, size)

    def plain(index: Tensor, reduce: str) -> Callable[[], Tensor]:
        expanded = index[:, None].expand_as(src)
        if reduce == "sum":
            return lambda: torch.zeros_like(table).scatter_add_(0, expanded, src)
        return lambda: torch.zeros_like(table).scatter_reduce_(
            0, expanded, src, reduce, include_self=False
        )

    return {
        "gather": (
            lambda: scatterops.gather(table, uniform),
            lambda: table.index_select(0, uniform),
        ),
        "sum": (lambda: scatterops.scatter(src, uniform, 0, size), plain(uniform, "sum")),
        "sum, hot ids": (lambda: scatterops.scatter(src, hot, 0, size), plain(hot, "sum")),
        "sum, hot ids, Groups": (lambda: scatterops.scatter(src, groups), plain(hot, "sum")),
        "max": (lambda: scatterops.scatter(src, uniform, 0, size, "max"), plain(uniform, "amax")),
    }


def main() -> None:
    build = scatterops.build_info()
    device = torch.device("cuda" if torch.cuda.is_available() and "CUDA" in build else "cpu")
    if device.type == "cuda":
        name, length = torch.cuda.get_device_name(), 1 << 21
    else:
        name, length = f"CPU, {torch.get_num_threads()} threads", 1 << 18
    size = length // 16
    print(f"Build:    {build}, with PyTorch {torch.__version__}")
    print(f"Device:   {name}")
    print(f"Workload: {length:,} rows of {WIDTH} float32, in {size:,} groups\n")
    print(f"{'':22}{'result':>8}{'scatterops':>14}{'PyTorch':>14}{'speed-up':>10}")
    for title, (ours, theirs) in _comparisons(length, size, device).items():
        if not torch.equal(ours(), theirs()):
            raise SystemExit(f"{title}: the result differs from PyTorch's")
        own, peer = median_microseconds(ours, device), median_microseconds(theirs, device)
        print(f"{title:22}{'equal':>8}{own:>11,.0f} us{peer:>11,.0f} us{peer / own:>9.1f}x")


if __name__ == "__main__":
    main()
