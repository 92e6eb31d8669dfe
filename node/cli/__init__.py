"""The peertune command."""
