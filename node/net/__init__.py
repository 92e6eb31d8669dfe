"""The peer-to-peer transport. Only this package imports libp2p."""
