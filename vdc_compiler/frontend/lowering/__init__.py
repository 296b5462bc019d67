"""ATen ops as tensor-graph nodes. Each module adds its ops to the table."""

from . import composites, division, indexing, pointwise, products, reductions, scans, scatters, sorting, views  # noqa: F401
from .table import LOWERINGS, CannotLower, Context, check_supported

__all__ = ["LOWERINGS", "CannotLower", "Context", "check_supported"]
