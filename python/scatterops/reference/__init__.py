"""Every operation in plain PyTorch: slow, differentiable, and independent of the kernels.

Float reductions are taken in float64 and rounded at the end.
"""

from .gather import gather
from .groups import Groups, group_rank
from .scatter import scatter, scatter_, scatter_max, scatter_min

__all__ = ["Groups", "gather", "group_rank", "scatter", "scatter_", "scatter_max", "scatter_min"]
