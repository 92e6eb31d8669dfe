"""Finding, downloading and pinning base models, without loading them."""
