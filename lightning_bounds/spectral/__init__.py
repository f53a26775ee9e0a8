"""The Lipschitz bound from l2 to l2, which uses how successive layers align."""
