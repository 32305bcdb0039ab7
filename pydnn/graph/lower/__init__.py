"""From a whole graph to one native program."""

from pydnn.graph.lower.engine import Engine, Runner, Timing

__all__ = ["Engine", "Runner", "Timing"]
