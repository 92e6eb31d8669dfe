"""A user's jobs: what was asked, what happened, and the result."""
