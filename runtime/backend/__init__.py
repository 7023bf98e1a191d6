"""The contract between the runtime and its backends, and the registry through which it reaches them."""
