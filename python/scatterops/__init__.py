"""Fast, reproducible gather and scatter for PyTorch."""

from scatterops import reference
from scatterops._faults import check
from scatterops._gather import gather
from scatterops._groups import Groups, group_rank
from scatterops._library import build_info
from scatterops._scatter import scatter, scatter_, scatter_max, scatter_min

__all__ = [
    "Groups",
    "build_info",
    "check",
    "gather",
    "group_rank",
    "reference",
    "scatter",
    "scatter_",
    "scatter_max",
    "scatter_min",
]
