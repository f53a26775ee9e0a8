"""Per-class counts, generalization gaps and their intervals."""
