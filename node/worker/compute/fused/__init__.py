"""The fast path: Llama's family with no padding, and with a backward pass written out by hand."""
