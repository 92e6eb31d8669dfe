"""The exact back ends: one forward and backward pass, and three sets of kernels that can run it.

Each equals `protocol.exact.reference` bit for bit.
"""
