"""The loopback HTTP API through which commands reach a running node."""
