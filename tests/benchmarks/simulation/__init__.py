"""A market on a virtual clock, around the product's own reputation, scheduling and pay."""
