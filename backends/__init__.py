"""The backends that ship with armlet. The runtime reaches them only through `armlet.backend.registry`."""
