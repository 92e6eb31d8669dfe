"""Small helpers and settings. Nothing here imports the rest of the node."""
