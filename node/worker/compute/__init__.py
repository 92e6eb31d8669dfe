"""From weights and rows to losses and gradients."""
