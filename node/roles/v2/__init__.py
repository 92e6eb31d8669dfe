"""What the roles do only on a version 2 network."""
