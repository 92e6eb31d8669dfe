"""The node's view of the chain, and its one sender."""
