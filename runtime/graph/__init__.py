"""The data that every floor shares: tensors, their quantisation, descriptors, layers and graphs."""

from armlet.graph.layers import Graph, Layer, State, Tensor, numbered

__all__ = ["Graph", "Layer", "State", "Tensor", "numbered"]
