"""A node's attestations: keeping them, exchanging them, and showing what they add up to."""
