"""Writing, reading and verifying a result folder."""
