"""Fixed samples of the data."""
