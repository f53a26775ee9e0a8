"""Two ways to hold non-negative tensors whose entries leave the range of floats."""
