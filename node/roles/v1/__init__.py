"""What the roles do only on a version 1 network."""
