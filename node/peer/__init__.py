"""What every role is given: signed messages, task files and served models."""
