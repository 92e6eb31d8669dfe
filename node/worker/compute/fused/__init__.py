"""The fused back end: Llama's family with no padding, and a backward pass written by hand."""
