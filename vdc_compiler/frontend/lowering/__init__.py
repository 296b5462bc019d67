"""ATen ops as tensor-graph nodes. Each module adds its ops to the table."""

from . import indexing, pointwise, products, reductions, views
from .table import LOWERINGS, CannotLower, Context

__all__ = ["LOWERINGS", "CannotLower", "Context", "indexing", "pointwise", "products", "reductions", "views"]
