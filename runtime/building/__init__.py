"""Making graphs: the `Network` that users write, and the tracer that turns any layers into core ones."""
