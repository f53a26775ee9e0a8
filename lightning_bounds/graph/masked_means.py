"""Finds the means over a padding mask: sums of the entries that a mask keeps, divided by at least their number.

Such a mean weighs its entries by numbers that are not negative and add up to at most 1, whatever the mask. That is
proved from the graph alone, by following each entry of the mask into the sum and into the count.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_bounds.graph.nodes import Kind, Node, ancestors, evaluate
from lightning_bounds.graph.operators import CASTS, RESHAPES, as_function_of, aten_names, is_move, named_arguments

_COMPARISONS = {f"aten.{name}": getattr(operator, name) for name in ("eq", "ne", "gt", "ge", "lt", "le")}
_AT_LEAST = aten_names("clamp clamp_min maximum max")


@dataclass(frozen=True)
class MaskedMean:
    """The sum over `dims` of `values * weights`, both broadcast to `shape`.

    `masks` are the integer and floating-point inputs that must hold only 0 and 1 for the weights to be a mean's.
    """

    values: Node
    weights: Node
    shape: torch.Size
    dims: tuple[int, ...]
    masks: frozenset[Node] = frozenset()


def find_masked_means(nodes: list[Node]) -> dict[Node, MaskedMean]:
    """The masked means among a graph's nodes, by the node that completes each."""
    candidates = [node for node in nodes if node.name in ("aten.div", "aten.sum") and node.kind is Kind.VARIABLE]
    if not any(_divides_by_data(node) for node in candidates):
        return {}
    tokens = ancestors(named_arguments(node)["indices"] for node in nodes if node.name == "aten.embedding")
    numeric = {node for node in nodes if node.name == "input" and node.dtype != torch.bool} - set(tokens)
    found = {}
    for node in candidates:
        if mean := _Matcher(set()).match(node):
            found[node] = mean
        elif mean := _Matcher(numeric).match(node):
            found[node] = replace(mean, masks=frozenset(numeric.intersection(ancestors([mean.weights]))))
    return found


@dataclass(frozen=True)
class _Entries:
    """A tensor made of the entries of `base` at `positions`, or of the results of a `test` on them."""

    base: Node
    positions: Tensor
    is_binary: bool
    test: tuple[str, float] | None = None
    is_negated: bool = False

    def negated(self) -> "_Entries":
        return replace(self, is_negated=not self.is_negated)


@dataclass(frozen=True)
class _Counts:
    """A tensor whose entries are no smaller than the sums of those rows of `mask` that `rows` names."""

    mask: _Entries
    rows: Tensor


class _Matcher:
    """Matches the forms of a masked mean, given that the inputs in `binary` hold only 0 and 1."""

    def __init__(self, binary: set[Node]) -> None:
        self._binary = binary

    def match(self, node: Node) -> MaskedMean | None:
        total = named_arguments(node)["self"] if _divides_by_data(node) else node
        while total.name in RESHAPES and is_move(total):
            total = total.args[0]
        if total.name != "aten.sum" or total.shape.numel() != node.shape.numel():
            return None
        term = named_arguments(total)["self"]
        if not term.shape.numel() or not term.shape or not term.is_float or not total.is_float:
            return None
        dims = _summed_dims(total)
        forms = self._divided_before(term) if total is node else self._divided_after(node, term, dims)
        for values, weights, mask, counts in forms:
            if counts is not None and _counts_cover(counts, mask, term.shape, dims):
                return MaskedMean(values, weights, term.shape, dims)
        return None

    def _divided_after(self, quotient: Node, term: Node, dims: tuple[int, ...]) -> Iterator[Any]:
        """`(values * mask).sum(dims) / count`."""
        divisor = named_arguments(quotient)["other"]
        shape = [1 if dim in dims else size for dim, size in enumerate(term.shape)]

        def beside_term(tensor: Tensor) -> Tensor:
            return tensor.expand(quotient.shape).reshape(shape)

        if (counts := self._counts(divisor)) is not None:
            for values, kept, mask in self._masked(term):
                weights = _weights(term, kept, Node(beside_term, (divisor,)))
                yield values, weights, mask, replace(counts, rows=beside_term(counts.rows))

    def _divided_before(self, term: Node) -> Iterator[Any]:
        """`(values * mask / count).sum(dims)` and `(values * (mask / count)).sum(dims)`."""
        if _divides_by_data(term):
            masked, divisor = term.args[:2]
            for values, kept, entries in self._masked(masked):
                yield values, _weights(term, kept, divisor), entries, self._counts(divisor)
        for values, weights in _factors(term):
            quotient, moved = _behind_moves(weights)
            if _divides_by_data(quotient):
                mask, counts = self._mask(quotient.args[0]), self._counts(quotient.args[1])
                if mask is not None and counts is not None:
                    positions, rows = (moved(part.expand(quotient.shape)) for part in (mask.positions, counts.rows))
                    yield values, weights, replace(mask, positions=positions), replace(counts, rows=rows)

    def _masked(self, term: Any) -> Iterator[tuple[Node, Node, _Entries]]:
        """Each way to read `term` as values with some set to 0: the values, and the node and entries of the mask."""
        if not isinstance(term, Node):
            return
        for values, factor in _factors(term):
            if (mask := self._mask(factor)) is not None:
                yield values, factor, mask
        if term.name in ("aten.where", "aten.masked_fill"):
            given = named_arguments(term)
            names = ("mask", "value", "self") if "mask" in given else ("condition", "self", "other")
            condition, if_true, if_false = (given[name] for name in names)
            if (mask := self._mask(condition)) is not None:
                if _is_zero(if_false):
                    yield if_true, condition, mask
                elif _is_zero(if_true):
                    yield if_false, Node(torch.logical_not, (condition,)), mask.negated()

    def _mask(self, node: Any) -> _Entries | None:
        entries = self._entries(node) if isinstance(node, Node) else None
        return entries if entries is not None and entries.is_binary else None

    def _entries(self, node: Node) -> _Entries | None:
        source, moved = _behind_moves(node)
        entries = self._computed_entries(source) if len(source.operands) == 1 else None
        if entries is None and (source.kind is Kind.DISCRETE or source in self._binary):
            entries = _Entries(source, _positions(source.shape), source.dtype == torch.bool or source in self._binary)
        return None if entries is None else replace(entries, positions=moved(entries.positions))

    def _computed_entries(self, node: Node) -> _Entries | None:
        """Follows a cast, a negation or a comparison with a number."""
        given, name = named_arguments(node), node.name
        is_negation = name == "aten.logical_not" or (name == "aten.bitwise_not" and node.dtype == torch.bool)
        is_negation |= name == "aten.rsub" and (given["other"], given["alpha"]) == (1, 1)
        is_comparison = name in _COMPARISONS and isinstance(given["other"], int | float)
        if not (is_negation or is_comparison or name in CASTS) or (entries := self._entries(node.operands[0])) is None:
            return None
        if entries.is_binary:
            results = (
                [_COMPARISONS[name](x, given["other"]) for x in (0, 1)]
                if is_comparison
                else [is_negation, not is_negation]
            )
            return None if results[0] == results[1] else entries.negated() if results[0] else entries
        if node.dtype != torch.bool:
            return None
        is_equality = is_negation or name == "aten.eq"
        test = "aten.ne" if is_equality or name in CASTS else name, given.get("other", 0)
        return replace(entries, is_binary=True, test=test, is_negated=is_equality)

    def _counts(self, node: Node) -> _Counts | None:
        source, moved = _behind_moves(node)
        if not (source.is_float or source.dtype in (torch.int32, torch.int64)):  # A narrower count could overflow.
            return None
        if source.name == "aten.sum" and (mask := self._mask(source.args[0])) is not None and mask.positions.numel():
            rows = replace(mask, positions=_by_result(mask.positions, _summed_dims(source)))
            return _Counts(rows, moved(_positions(source.shape)))
        if (smaller := _no_larger_operand(source)) is not None and (counts := self._counts(smaller)) is not None:
            return replace(counts, rows=moved(counts.rows.expand(source.shape)))
        return None


def _counts_cover(counts: _Counts, mask: _Entries, shape: torch.Size, dims: tuple[int, ...]) -> bool:
    """Whether each sum is divided by the count of exactly the mask's entries that took part in it."""
    counted = counts.mask
    if (counted.base, counted.test, counted.is_negated) != (mask.base, mask.test, mask.is_negated):
        return False
    rows, summed = (_by_result(part.expand(shape), dims) for part in (counts.rows, mask.positions))
    return bool((rows == rows[:, :1]).all()) and torch.equal(counted.positions[rows[:, 0]], summed)


def _no_larger_operand(node: Node) -> Node | None:
    """The only operand that depends on the input, if the node is at least as large as it."""
    varying = [operand for operand in node.operands if operand.kind is not Kind.CONSTANT]
    given = named_arguments(node)
    if node.name == "aten.add":
        keeps = given["alpha"] == 1 and isinstance(given["other"], int | float) and given["other"] >= 0
    else:
        keeps = node.name in CASTS or (node.name in _AT_LEAST and given.get("max") is None and len(given) > 1)
    return varying[0] if keeps and len(varying) == 1 and "dim" not in given else None


def _weights(term: Node, kept: Node, divisor: Node) -> Node:
    def divided(mask: Tensor, counts: Tensor) -> Tensor:
        return (mask.to(term.dtype) / counts).expand(term.shape)

    return Node(divided, (kept, divisor), module=term.module, shape=term.shape, dtype=term.dtype)


def _divides_by_data(node: Node) -> bool:
    if node.name != "aten.div" or named_arguments(node).get("rounding_mode") is not None:
        return False
    return all(isinstance(operand, Node) and operand.kind is not Kind.CONSTANT for operand in node.args[:2])


def _factors(node: Node) -> list[tuple[Node, Node]]:
    """The two tensors that the node multiplies, in both orders."""
    is_product = node.name == "aten.mul" and all(isinstance(operand, Node) for operand in node.args[:2])
    return [(node.args[0], node.args[1]), (node.args[1], node.args[0])] if is_product else []


def _behind_moves(node: Node) -> tuple[Node, Callable[[Tensor], Tensor]]:
    """The node from which `node` is only reshaped, sliced or repeated, and the function that does so."""
    if not (is_move(node) and node.name != "getitem" and len(node.operands) == 1):
        return node, lambda tensor: tensor
    source, moved = _behind_moves(node.operands[0])
    return source, lambda tensor: as_function_of(node, list(node.operands))(moved(tensor))


def _is_zero(argument: Any) -> bool:
    if not isinstance(argument, Node):
        return bool(argument == 0)
    is_fixed = argument.kind is Kind.CONSTANT and all(node.name != "stored" for node in ancestors([argument]))
    return is_fixed and not bool(evaluate([argument])[0].any())


def _summed_dims(total: Node) -> tuple[int, ...]:
    count = len(total.args[0].shape)
    return tuple(sorted(dim % max(count, 1) for dim in named_arguments(total).get("dim") or range(count)))


def _positions(shape: torch.Size) -> Tensor:
    return torch.arange(shape.numel(), device="cpu").view(shape)


def _by_result(terms: Tensor, dims: tuple[int, ...]) -> Tensor:
    """One row for each entry of the sum over `dims`, with the terms that it adds up."""
    last = terms.movedim(dims, tuple(range(-len(dims), 0)))
    return last.reshape(-1, last.shape[last.ndim - len(dims) :].numel())
