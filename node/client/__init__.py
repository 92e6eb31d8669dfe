"""How another process calls a running node."""
