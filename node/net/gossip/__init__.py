"""Publish and subscribe over GossipSub, with every message validated before it is forwarded."""
