"""Backend-free rewrites of a graph of core layers with known shapes."""

from armlet.graph import Graph
from armlet.options import Limits


def optimize(graph: Graph, limits: Limits) -> Graph:
    """An equivalent graph with the same input tensors and output names."""
    return graph.pruned()
