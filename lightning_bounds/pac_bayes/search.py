"""Finds a good point of the grid with few trials. The certificate holds for whichever point it finds."""

from collections.abc import Callable
from itertools import product

from lightning_bounds.pac_bayes.bound import error_upper
from lightning_bounds.pac_bayes.draws import Draws, Grid
from lightning_bounds.pac_bayes.weights import Weights

MAX_TRIALS = 36
_KL_PER_EXAMPLE = (0.002, 0.02, 0.2)
# Along the diagonal the KL stays the same, and the valley of good points tends to run that way.
_MOVES = ((1, 1), (-1, -1), (1, 0), (0, 1), (-1, 0), (0, -1))

Point = tuple[int, int]


def _starting_points(draws: Draws, grid: Grid, examples: int) -> list[Point]:
    """For a few scales and a few sizes of the KL, the largest fraction that stays within that size."""
    columns = range(len(grid.scales) - 1, -1, -max(1, len(grid.scales) // 6))[:6]
    return [
        (max(0, sum(draws.kl(a, grid.scales[column]) <= size * examples for a in grid.fractions) - 1), column)
        for size, column in product(_KL_PER_EXAMPLE, columns)
    ]


def search(
    draws: Draws,
    grid: Grid,
    estimate_error: Callable[[Weights], float],
    examples: int,
    delta: float,
    *,
    start: tuple[float, float] | None = None,
) -> tuple[float, float]:
    """The fraction and the scale with the lowest expected bound, by descent from `start` or from a spread of points."""
    expected: dict[Point, float] = {}

    def values(point: Point) -> tuple[float, float]:
        return grid.fractions[point[0]], grid.scales[point[1]]

    def best_after(points: list[Point]) -> Point:
        for point in points:
            is_inside = 0 <= point[0] < len(grid.fractions) and 0 <= point[1] < len(grid.scales)
            if not is_inside or point in expected or len(expected) >= MAX_TRIALS:
                continue
            ratio = draws.log_ratio(*values(point))
            if not expected or error_upper(0, examples, ratio, delta) < min(expected.values()):
                errors = estimate_error(draws.weights(*values(point))) * examples
                expected[point] = float(error_upper(errors, examples, ratio, delta))
        return min(expected, key=expected.__getitem__)

    if start is None:
        best = best_after(_starting_points(draws, grid, examples))
    else:
        best = best_after([(grid.fractions.index(start[0]), grid.scales.index(start[1]))])
    while (better := best_after([(best[0] + down, best[1] + right) for down, right in _MOVES])) != best:
        best = better
    return values(best)
