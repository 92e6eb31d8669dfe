"""The rules of peertune, with no I/O and no clock."""
