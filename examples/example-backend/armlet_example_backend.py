"""A whole backend: it takes float32 matrix products, and leaves every other layer to the next backend in line.

pip install ./examples/example-backend
armlet inspect model.onnx -c blas,neon,ref
"""

import numpy as np

from armlet import Backend, Options, QueueDescriptor, Support, WorkingMemory, Workload, WorkloadFactory, ops
from armlet.graph import Layer


class BlasBackend(Backend):
    name = "blas"

    def supports(self, layer: Layer) -> Support:
        if not isinstance(layer.op, ops.MatMul):
            return Support("it only multiplies matrices")
        return Support("" if layer.inputs[0].dtype == np.float32 else "it only takes float32")

    def create_workload_factory(self, options: Options | None = None) -> WorkloadFactory:
        return BlasFactory(self, options or Options())


class BlasFactory(WorkloadFactory):
    def build(self, descriptor: QueueDescriptor) -> Workload:
        return BlasMatMul(descriptor)


class BlasMatMul(Workload):
    def execute_async(self, working_memory: WorkingMemory) -> None:
        # Calls may overlap, so every array comes from the call's own working memory.
        a, b, *bias = (working_memory[handle] for handle in self.descriptor.inputs)
        output = working_memory.output(self.descriptor.outputs[0])
        np.matmul(a, b, out=output)
        if bias:
            output += bias[0]
