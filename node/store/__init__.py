"""What a node keeps in its home."""
