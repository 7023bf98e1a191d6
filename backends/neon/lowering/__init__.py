"""From core layers to steps: which kernel, over which memory, with which packed weights."""
