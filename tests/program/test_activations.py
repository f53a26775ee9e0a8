"""Each activation's record against its values on dense grids."""

import math

import pytest
import torch

from lightning_bounds.program import activations

RECORDS = {
    **activations.ACTIVATIONS,
    "steep leaky_relu": activations.leaky_relu(3.0),
    "negative leaky_relu": activations.leaky_relu(-2.5),
    "steep elu": activations.elu(1.7, 1.0, 2.0),
    "negative elu": activations.elu(-0.5, -2.0),
    "concave softplus": activations.softplus(-0.5, 40.0),
    "softshrink": activations.softshrink(0.7),
    "clamp": activations.clamp(0.1, 6.0),
    "floor": activations.clamp(-0.3, math.inf),
    "crossed clamp": activations.clamp(2.0, 1.0),
}
each_record = pytest.mark.parametrize("f", RECORDS.values(), ids=RECORDS)


def intervals(dtype=torch.float64):
    """Random ones of every width, and all between the places where kinks are, with a grid on each."""
    middle, radius = 4 * torch.randn(150), 10 ** (3.5 * torch.rand(150) - 2)
    special = torch.combinations(torch.tensor([-3.0, -1.0, 0.0, 1.0, 3.0, 6.0]), with_replacement=True)
    low, high = (torch.cat([middle + side * radius, special[:, max(side, 0)]]).to(dtype) for side in (-1, 1))
    return low, high, low.double().lerp(high.double(), torch.linspace(0, 1, 2001, dtype=torch.float64)[:, None])


@each_record
def test_the_global_limits_hold(f):
    x = torch.linspace(-30, 30, 240001, dtype=torch.float64)
    slopes = f.function(x).diff() / x.diff()
    assert f.slopes[0] - 1e-9 <= slopes.min() <= slopes.max() <= f.slopes[1] + 1e-9
    assert f.function(x).abs().max() <= f.largest
    if f is not RECORDS["crossed clamp"]:
        assert (slopes.min(), slopes.max()) == pytest.approx(f.slopes, abs=2e-3)


@each_record
def test_the_range_on_an_interval_is_that_of_the_grid(f):
    low, high, x = intervals()
    values, (least, greatest) = f.function(x), f.range_on(low, high)
    gaps = torch.stack([values.amin(0) - least, greatest - values.amax(0)])
    assert (gaps >= -1e-14).all()
    assert (gaps <= f.lipschitz * (x[1] - x[0]) + 1e-14).all()


@each_record
def test_the_slopes_on_an_interval_are_those_of_the_grid(f):
    low, high, x = (part[..., :150] for part in intervals())
    slopes, (least, greatest) = f.function(x).diff(dim=0) / x.diff(dim=0), f.slopes_on(low, high)
    gaps = torch.stack([slopes.amin(0) - least, greatest - slopes.amax(0)])
    assert (gaps >= -1e-8).all()
    # The grid cannot resolve a kink in its first or last cell.
    near_end = [(end - knot).abs() < x[1] - x[0] for end in (low, high) for knot in f.knots]
    assert ((gaps <= 12 * (x[1] - x[0]) + 1e-8) | torch.stack(near_end).any(0)).all()


@each_record
def test_slopes_are_covered_where_an_interval_ends_at_a_kink(f):
    low, high, x = (part[..., 150:] for part in intervals())
    slopes, (least, greatest) = f.function(x).diff(dim=0) / x.diff(dim=0), f.slopes_on(low, high)
    assert ((low == high) | ((least - 1e-8 <= slopes) & (slopes <= greatest + 1e-8))).all()


@each_record
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float64, 1e-12), (torch.float32, 1e-4)])
def test_the_relaxation_encloses_the_function_and_is_no_worse_than_its_range(f, dtype, rounding):
    low, high, x = intervals(dtype)
    values = f.function(x)
    below, above = (line.slope * x + line.offset for line in f.relaxation(low, high))
    assert (below <= values + rounding).all()
    assert (values <= above + rounding).all()
    least, greatest = f.range_on(low, high)
    assert ((above - below)[1000] <= greatest - least + rounding).all()
    # On a short interval both lines nearly touch the function, which flat ones would do only at an end.
    for gap in (values - below, above - values):
        assert (gap[[0, 1000, 2000]].amin(0) <= 0.5 * (high - low) ** 2 + rounding).all()
        assert (gap.amin(0) <= 0.01 * (high - low) ** 2 + f.lipschitz * (x[1] - x[0]) + rounding).all()


@each_record
def test_offsets_hold_for_any_slope(f):
    low, high, x = intervals()
    slope = torch.randn_like(low)
    below, above = f.offsets(slope, low, high)
    rest = f.function(x) - slope * x
    assert ((below - 1e-12 <= rest) & (rest <= above + 1e-12)).all()


@each_record
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_bounds_hold_on_intervals_that_are_huge_or_far_from_zero(f, dtype):
    ends = [(-3e24, 7e24), (-1e25, 0), (-3e9, 7e9), *((1e7 + 2 * k, 1e7 + 2 * k + 2) for k in range(4))]
    low, high = torch.tensor(ends, dtype=dtype).T
    near_zero = torch.linspace(-8, 8, 161).double()[:, None].clamp(low.double(), high.double())
    x = torch.cat([near_zero, low.double().lerp(high.double(), torch.linspace(0, 1, 101).double()[:, None])])
    for exact, (least, greatest) in ((f.function(x), f.range_on(low, high)), (f.derivative(x), f.slopes_on(low, high))):
        rounding = 1e-6 * (1 + exact.abs())
        assert ((least <= exact + rounding) & (exact - rounding <= greatest)).all()
    assert all(part.isfinite().all() for line in f.relaxation(low, high) for part in line)


def test_a_relu_gets_the_lines_of_crown():
    low, high = torch.tensor([[-1.0, -3.0, 1.0, -2.0], [3.0, 1.0, 2.0, -1.0]])
    below, above = RECORDS["relu"].relaxation(low, high)
    expected = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [0.75, 0.25, 1, 0], [0.75, 0.75, 0, 0]])
    torch.testing.assert_close(torch.stack([*below, *above]), expected)


@each_record
def test_bounds_run_under_vmap_and_have_finite_gradients(f):
    def bounds(low, high):
        below, above = f.relaxation(low, high)
        return torch.stack([*f.range_on(low, high), *f.slopes_on(low, high), *below, *above], -1)

    low, high = (end[-30:].view(3, 10).requires_grad_() for end in intervals()[:2])
    found = torch.vmap(bounds)(low, high)
    torch.testing.assert_close(found, bounds(low, high))
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(found.sum(), (low, high)))
