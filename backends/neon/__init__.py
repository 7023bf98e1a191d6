"""The neon backend: vector kernels compiled for the exact core."""

from armlet.backend import Backend, Support


class NeonBackend(Backend):
    name = "neon"

    def supports(self, layer):
        return Support("it has no kernel")

    def create_workload_factory(self, options=None):
        raise NotImplementedError
