"""Layer descriptors by family: parameters, validation and shape rule."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from armlet.graph.descriptor import Op as Op
    from armlet.ops.attention import Attention as Attention
    from armlet.ops.base import Composite as Composite
    from armlet.ops.base import Dynamic as Dynamic
    from armlet.ops.block_weights import BlockGather as BlockGather
    from armlet.ops.block_weights import BlockMatMul as BlockMatMul
    from armlet.ops.blocks import BatchToSpace as BatchToSpace
    from armlet.ops.blocks import ChannelShuffle as ChannelShuffle
    from armlet.ops.blocks import DepthToSpace as DepthToSpace
    from armlet.ops.blocks import Flatten as Flatten
    from armlet.ops.blocks import Reverse as Reverse
    from armlet.ops.blocks import SpaceToBatch as SpaceToBatch
    from armlet.ops.blocks import SpaceToDepth as SpaceToDepth
    from armlet.ops.blocks import Split as Split
    from armlet.ops.blocks import Tile as Tile
    from armlet.ops.control import If as If
    from armlet.ops.control import Loop as Loop
    from armlet.ops.custom import Custom as Custom
    from armlet.ops.dense import Activation as Activation
    from armlet.ops.dense import AddMulAdd as AddMulAdd
    from armlet.ops.dense import FakeQuantization as FakeQuantization
    from armlet.ops.dense import Fill as Fill
    from armlet.ops.dense import FullyConnected as FullyConnected
    from armlet.ops.elementwise import Cast as Cast
    from armlet.ops.elementwise import Dequantize as Dequantize
    from armlet.ops.elementwise import Elementwise as Elementwise
    from armlet.ops.elementwise import Quantize as Quantize
    from armlet.ops.elementwise import Reinterpret as Reinterpret
    from armlet.ops.indexing import Gather as Gather
    from armlet.ops.indexing import GatherND as GatherND
    from armlet.ops.indexing import Resample as Resample
    from armlet.ops.indexing import Sample as Sample
    from armlet.ops.indexing import ScatterElements as ScatterElements
    from armlet.ops.indexing import ScatterND as ScatterND
    from armlet.ops.linear import MatMul as MatMul
    from armlet.ops.movement import BroadcastTo as BroadcastTo
    from armlet.ops.movement import Concat as Concat
    from armlet.ops.movement import Pad as Pad
    from armlet.ops.movement import Rank as Rank
    from armlet.ops.movement import Reshape as Reshape
    from armlet.ops.movement import Shape as Shape
    from armlet.ops.movement import StridedSlice as StridedSlice
    from armlet.ops.movement import Transpose as Transpose
    from armlet.ops.normalization import BatchNorm as BatchNorm
    from armlet.ops.normalization import InstanceNorm as InstanceNorm
    from armlet.ops.normalization import L2Normalize as L2Normalize
    from armlet.ops.normalization import LayerNorm as LayerNorm
    from armlet.ops.normalization import LocalResponseNorm as LocalResponseNorm
    from armlet.ops.recurrent import Lstm as Lstm
    from armlet.ops.reduction import ArgMinMax as ArgMinMax
    from armlet.ops.reduction import CumSum as CumSum
    from armlet.ops.reduction import Normalize as Normalize
    from armlet.ops.reduction import Reduce as Reduce
    from armlet.ops.reduction import Softmax as Softmax
    from armlet.ops.reduction import TopK as TopK
    from armlet.ops.resize import Resize as Resize
    from armlet.ops.selection import NonZero as NonZero
    from armlet.ops.transposed import ConvTranspose as ConvTranspose
    from armlet.ops.window import Conv as Conv
    from armlet.ops.window import Pool as Pool

# Families are imported on first use: a compiled model needs none of them to start.
FAMILIES = {
    "attention": "Attention",
    "base": "Composite Dynamic Op",
    "block_weights": "BlockGather BlockMatMul",
    "blocks": "BatchToSpace ChannelShuffle DepthToSpace Flatten Reverse SpaceToBatch SpaceToDepth Split Tile",
    "control": "If Loop",
    "custom": "Custom",
    "dense": "Activation AddMulAdd FakeQuantization Fill FullyConnected",
    "detection": "DetectionPostProcess SelectBoxes",
    "elementwise": "Cast Dequantize Elementwise Quantize Reinterpret",
    "indexing": "Append Coordinates DynamicSlice Gather GatherND Overwrite Resample Sample ScatterElements "
    "ScatterND UpdateSlice",
    "linear": "MatMul",
    "movement": "BroadcastTo Concat Count Pad Rank Reshape Shape Sizes StridedSlice Transpose",
    "nested": "Branch Nested Repeat",
    "normalization": "BatchNorm InstanceNorm L2Normalize LayerNorm LocalResponseNorm",
    "random": "Multinomial Random",
    "recurrent": "Lstm",
    "reduction": "ArgMinMax CumSum Normalize Reduce Softmax TopK",
    "resize": "Resize ResizeTaps",
    "selection": "Distinct NonMaxSuppression NonZero Survivors",
    "signal": "Rfft",
    "transposed": "ConvTranspose",
    "window": "Conv Pool",
}


def __getattr__(name: str) -> Any:
    for family, names in FAMILIES.items():
        if name in names.split():
            return globals().setdefault(name, getattr(import_module(f"armlet.ops.{family}"), name))
    raise AttributeError(f"module 'armlet.ops' has no attribute {name!r}")
