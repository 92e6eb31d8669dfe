"""The handler of each kind of request."""
