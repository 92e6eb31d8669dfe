"""What only version 1 of the market has. Released nodes apply these rules, so they are frozen."""
