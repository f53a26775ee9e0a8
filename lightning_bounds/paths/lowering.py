"""The released home of the interface for users' rules, which `program` defines."""

from lightning_bounds.program.lowering import NoBoundError, Operation, register_rule

__all__ = ["NoBoundError", "Operation", "register_rule"]
