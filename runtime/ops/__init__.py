"""Layer descriptors by family: parameters, validation and shape rule."""

from importlib import import_module
from typing import Any

# Families are imported on first use: a compiled model needs none of them to start.
FAMILIES = {
    "base": "Composite Dynamic Op",
    "blocks": "BatchToSpace ChannelShuffle DepthToSpace Flatten Reverse SpaceToBatch SpaceToDepth Tile",
    "control": "If Loop",
    "custom": "Custom",
    "dense": "Activation AddMulAdd FakeQuantization Fill FullyConnected",
    "elementwise": "Cast Dequantize Elementwise Quantize Reinterpret",
    "imported": "Imported",
    "indexing": "Gather GatherND NonZero Resample ScatterND",
    "linear": "MatMul",
    "movement": "BroadcastTo Concat Pad Rank Reshape Shape StridedSlice Transpose",
    "normalization": "BatchNorm InstanceNorm L2Normalize LayerNorm LocalResponseNorm",
    "recurrent": "Lstm",
    "reduction": "ArgMinMax CumSum Normalize Reduce Softmax TopK",
    "resize": "Resize",
    "transposed": "ConvTranspose",
    "window": "Conv Pool",
}


def __getattr__(name: str) -> Any:
    for family, names in FAMILIES.items():
        if name in names.split():
            return getattr(import_module(f"armlet.ops.{family}"), name)
    raise AttributeError(f"module 'armlet.ops' has no attribute {name!r}")
