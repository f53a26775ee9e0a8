"""Path-norms and the bounds built on them."""
