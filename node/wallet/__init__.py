"""A node's balances, stakes and seats."""
