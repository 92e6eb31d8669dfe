"""The Vyper contracts, their compiled artifacts and a typed binding."""
