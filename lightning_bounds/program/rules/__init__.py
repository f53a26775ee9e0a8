"""One rule per operator, by family. Importing this package registers them."""

from lightning_bounds.program.rules import activations, arithmetic, attention, layers, moves, normalization, pooling

__all__ = ["activations", "arithmetic", "attention", "layers", "moves", "normalization", "pooling"]
