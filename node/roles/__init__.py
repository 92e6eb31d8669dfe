"""A task's life, as each party lives it."""
