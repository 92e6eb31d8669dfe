"""The page that a node serves about itself."""
