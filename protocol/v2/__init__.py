"""Version 2 of the market, as its contracts define it. Nodes do not use it yet."""
