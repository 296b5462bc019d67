"""The CPU meaning of a program. It executes the encoded streams, engine by engine; it never sees the graph."""

from .machine import simulate

__all__ = ["simulate"]
