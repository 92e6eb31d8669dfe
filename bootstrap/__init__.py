"""Starting a network: the embedded chain, deployment, the network file and the devnet."""
