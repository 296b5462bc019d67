"""ATen ops as tensor-graph nodes. Each module adds its ops to the table."""

# ruff: noqa: F401
from . import (
    composites,
    convolution,
    division,
    indexing,
    pointwise,
    products,
    reductions,
    scans,
    scatters,
    sorting,
    views,
)
from .table import LOWERINGS, CannotLower, Context, RowsVary, check_supported

__all__ = ["LOWERINGS", "CannotLower", "Context", "RowsVary", "check_supported"]
