"""From a user's files to examples. Nothing here needs a tokenizer."""
