"""Version 2 of the market: shares of a sample, disputes before a jury, and a log in windows."""
