"""Data-parallel training: several processes share each batch.

The node's own worker is the leader, and alone logs and runs the optimiser. Helpers only compute
gradients.
"""
