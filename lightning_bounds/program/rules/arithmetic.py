"""Sums, products and quotients, entry by entry."""

import torch

from lightning_bounds.program.lowering import NoBoundError, Operation, derived, is_constant, rule
from lightning_bounds.program.rules.normalization import unit_vector
from lightning_bounds.program.steps import Step


@rule("aten.add")
def add(operation: Operation) -> Step:
    return operation.add(operation["self"], operation.times(operation["other"], operation["alpha"]))


@rule("aten.sub")
def subtract(operation: Operation) -> Step:
    return operation.subtract(operation["self"], operation.times(operation["other"], operation["alpha"]))


@rule("aten.rsub")
def subtract_from(operation: Operation) -> Step:
    return operation.subtract(operation["other"], operation.times(operation["self"], operation["alpha"]))


@rule("aten.mul")
def multiply(operation: Operation) -> Step:
    return operation.multiply(operation["self"], operation["other"])


@rule("aten.addcmul")
def add_product(operation: Operation) -> Step:
    first, second = operation["tensor1"], operation["tensor2"]
    both_constant = is_constant(first) and is_constant(second)
    product = derived(torch.mul, first, second) if both_constant else operation.multiply(first, second)
    return operation.add(operation["self"], operation.times(product, operation["value"]))


@rule("aten.div")
def divide(operation: Operation) -> Step:
    if operation.arguments.get("rounding_mode") is not None:
        raise NoBoundError("it rounds")
    if not is_constant(operation["other"]):
        return unit_vector(operation)
    reciprocal = derived(lambda divisor: 1 / torch.as_tensor(divisor, dtype=torch.float64), operation["other"])
    return operation.affine(operation["self"], scale=reciprocal)


@rule("aten.pow")
def square(operation: Operation) -> Step:
    if operation["exponent"] != 2:
        raise NoBoundError("only squares have a rule")
    return operation.multiply(operation["self"], operation["self"])
