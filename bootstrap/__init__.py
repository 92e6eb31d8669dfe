"""How a network comes to exist: chain, deployment, network file, devnet."""
