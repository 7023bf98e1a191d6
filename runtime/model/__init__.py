"""What users hold: `load`, `compile`, the `Model` and its queue."""
