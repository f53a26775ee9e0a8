import os
from functools import partial
from pathlib import Path

import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct
from torch import nn
from torch.nn import functional

from common import data
from common.options import RecipeError
from lightning_bounds import convolutional_nngp_kernel, gp_posterior, init, nngp_kernel
from lightning_bounds.gaussian import kernels, posterior
from lightning_bounds.gaussian.activations import NAMED
from tests.oracles import gaussian as oracle

VARIANCES = {"weight_variance": 1.7, "bias_variance": 0.1}
RELU = {"activation": "relu", "weight_variance": 2, "bias_variance": 0}


def examples(count, *shape):
    sizes = torch.linspace(0.2, 2, count, dtype=torch.float64).view(-1, *[1] * len(shape))
    return sizes * torch.randn(count, *shape, dtype=torch.float64)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("tanh", 1e-7), ("erf", 1e-12), ("gelu", 1e-7), ("sigmoid", 1e-7), ("elu", 1e-5), ("leaky_relu", 2e-4)],
)
def test_against_quadrature_pair_by_pair(name, tolerance, device):
    x1, x2 = examples(2, 5), examples(2, 5)
    x1[0] = 0
    found = nngp_kernel(x1.to(device), x2.to(device), depth=2, activation=name, **VARIANCES)
    assert found.device.type == device.type
    torch.testing.assert_close(found.cpu(), oracle.kernel(x1, x2, 2, NAMED[name], 1.7, 0.1), rtol=tolerance, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("depth", [0, 1, 20])
def test_relu_across_blocks(depth, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(kernels, "_HOST_BLOCK_BYTES", 1)
    x, chosen = examples(37, 4).to(dtype), [0, 15, 16, 36]
    kernel = partial(nngp_kernel, depth=depth, activation="relu", **VARIANCES)
    expected = oracle.kernel(x[chosen], x[::4], depth, None, 1.7, 0.1, product=oracle.relu_product).to(dtype)
    whole, close = kernel(x, x), partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    assert torch.equal(whole, whole.T)
    close(whole[chosen, ::4], expected)
    close(kernel(x[:20], x[2:]), whole[:20, 2:])


@pytest.mark.parametrize(
    ("tabulated", "name", "weight_variance", "tolerance"),
    [(lambda u: -u.erf(), "erf", 25, 1e-7), (lambda u: u.clamp(0, 1e9), "relu", 2, 3e-6)],
)
def test_the_table_agrees_with_closed_forms_at_all_sizes(tabulated, name, weight_variance, tolerance):
    x = examples(12, 3) * torch.logspace(-3, 0, 12)[:, None]
    x[1] = x[0] * (1 + 1e-4)
    kernel = partial(nngp_kernel, x, x, depth=2, weight_variance=weight_variance, bias_variance=0)
    expected = kernel(activation=name)
    scale = expected.diagonal().sqrt()
    assert ((kernel(activation=tabulated) - expected) / scale / scale[:, None]).abs().max() < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["relu", "erf", pytest.param("tanh", marks=pytest.mark.slow)])
def test_exact_for_duplicates_and_zeros_even_when_chaotic(name, dtype):
    x = torch.randn(5, 7).to(dtype)
    x[3], x[4] = x[0], 0
    kernel = partial(nngp_kernel, depth=40, activation=name, weight_variance=6, bias_variance=0)
    whole, variance = kernel(x, x), 6 * float(x[0].double().square().mean())
    for _ in range(40):
        variance = 6 * float(oracle.WEIGHTS @ NAMED[name](variance**0.5 * oracle.GRID).square())
    assert float(whole[0, 0]) == pytest.approx(variance, rel=1e-7)
    assert whole[0, 0] == whole[0, 3] == whole[3, 3] == kernel(x[3:], x[:2])[0, 0]
    assert whole[4].tolist() == [0] * 5
    assert torch.linalg.eigvalsh(whole.double())[0] > -1e-6 * variance


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.LeakyReLU(0.3), torch.abs, torch.neg])
def test_float32_is_within_rounding_of_float64_at_every_angle(activation):
    angles = torch.linspace(0, torch.pi, 2001, dtype=torch.float64)
    x = torch.stack([angles.cos(), angles.sin()], 1)
    kernel = partial(nngp_kernel, depth=1, activation=activation, weight_variance=2, bias_variance=0)
    exact = kernel(x[:1], x)
    assert (kernel(x[:1].float(), x.float()) - exact).abs().max() < 5e-7 * exact[0, 0]


@pytest.mark.parametrize("size", [1e-3, 1, 50])
def test_sine_at_any_size(size):
    x = size * examples(5, 3)
    x[1], x[2] = 0, x[0] + 0.1 * x[2] / size
    expected = 0.1 + 1.7 * x @ x.T / 3
    for _ in range(2):
        mean = (expected.diagonal() + expected.diagonal()[:, None]) / 2
        expected = 0.1 + 1.7 * ((expected - mean).exp() - (-expected - mean).exp()) / 2
    torch.testing.assert_close(nngp_kernel(x, x, depth=2, activation="sin", **VARIANCES), expected, rtol=1e-10, atol=0)


def test_chaos_does_not_amplify_float32s_rounding():
    x = torch.randn(1, 5) + 1e-4 * torch.randn(4, 5)
    kernel = partial(nngp_kernel, depth=40, activation="erf", weight_variance=6, bias_variance=0)
    torch.testing.assert_close(kernel(x, x), kernel(x.double(), x.double()).float())


def test_a_faded_kernel_keeps_its_correlations():
    x = torch.randn(4, 6, dtype=torch.float64)
    faded = nngp_kernel(x, x, depth=200, **{**RELU, "weight_variance": 0.2})
    torch.testing.assert_close(faded * 10.0**201, nngp_kernel(x, x, depth=200, **RELU))
    assert not nngp_kernel(x.float(), x.float(), depth=200, **{**RELU, "weight_variance": 0.2}).any()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((2, 4, 5), (3, 3), {"padding": "same"}),
        ((1, 5, 4), (2, 3), {"padding": "same", "dilation": (1, 2)}),
        ((2, 7, 6), (3, 2), {"padding": (1, 0), "stride": 2}),
        ((3, 9), (3,), {"padding": "valid"}),
        ((1, 3, 3, 3), (2, 2, 2), {"padding": 1}),
    ],
)
@pytest.mark.parametrize("bias_variance", [0, 0.1])
def test_convolutions_against_torchs(shape, size, options, bias_variance, device):
    x = examples(3, *shape)
    x[0, :, :3] = 0
    settings = {**RELU, "bias_variance": bias_variance, "kernel_size": size, **options}
    found = convolutional_nngp_kernel(x.to(device), x[1:].to(device), depth=2, **settings)
    expected = oracle.kernel(x, x[1:], 2, None, 2, bias_variance, product=oracle.relu_product, size=size, **options)
    torch.testing.assert_close(found.cpu(), expected)


def test_a_tabulated_convolution_with_empty_positions():
    x = examples(20, 1, 4, 4).relu()
    x[:, :, :3] = 0
    kernel = partial(convolutional_nngp_kernel, x, x, depth=2, weight_variance=2, bias_variance=0)
    torch.testing.assert_close(kernel(activation=lambda u: -u.erf()), kernel(activation="erf"))


@pytest.mark.parametrize("is_convolutional", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("ensemble", ["normal", "uniform", "orthogonal", "low_rank", "block_sparse"])
def test_wide_finite_networks_of_every_ensemble(ensemble, is_convolutional):
    x = examples(4, 2, 5, 5).float()
    if is_convolutional:
        options = {"kernel_size": 3, "stride": 2, "padding": 1}
        hidden = nn.Conv2d(2, 96, **options), nn.Tanh(), nn.Conv2d(96, 96, **options), nn.Tanh()
        model, limit = nn.Sequential(*hidden, nn.Flatten(), nn.Linear(4 * 96, 96)), convolutional_nngp_kernel
    else:
        model, limit, options = nn.Sequential(nn.Flatten(), oracle.stack([50, 128, 128, 128])), nngp_kernel, {}
    covariances = []
    for _ in range(60):
        init.edge_of_chaos_(model, "linear", ensemble=ensemble, rank_fraction=0.5, **VARIANCES)
        y = model(x).detach()
        covariances.append(y @ y.T / y.shape[1])
    expected = limit(x, x, depth=2, activation="tanh", **VARIANCES, **options)
    assert (torch.stack(covariances).mean(0) - expected).norm() < 0.07 * expected.norm()


def test_shapes_and_dtypes():
    x = torch.randint(5, (3, 2, 2))
    assert torch.equal(nngp_kernel(x, x, depth=1, **RELU), nngp_kernel(*[x.flatten(1).float()] * 2, depth=1, **RELU))
    assert torch.equal(nngp_kernel(x.to(torch.uint16), x, depth=0, **RELU), nngp_kernel(x, x + 0.0, depth=0, **RELU))
    assert nngp_kernel(x[:0], x, depth=1, **RELU).shape == (0, 3)
    assert nngp_kernel(x.double(), x.half(), depth=1, **RELU).dtype == torch.float64
    with torch.autocast("cpu"):
        under_autocast = nngp_kernel(x / 3, x / 3, depth=1, **RELU)
    assert torch.equal(under_autocast, nngp_kernel(x / 3, x / 3, depth=1, **RELU))


X = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("x1", "x2", "options", "message"),
    [
        (X, X[:, :2], {}, "one shape"),
        (X[0], X[0], {}, "examples, features"),
        (X.numpy(), X, {}, "torch.Tensor"),
        (X, None, {}, "pass it twice"),
        (X.to_sparse(), X, {}, "dense tensor"),
        (X.double() * 1e200, X, {}, "Normalise the inputs"),
        (X, X, {"activation": lambda u: (30 * u).sin()}, "too abruptly"),
        (X, X / 0, {}, "`x2` contains NaN"),
        (X, X, {"depth": -1}, "`depth`"),
        (X, X, {"bias_variance": -1}, "`bias_variance`"),
        (X, X, {"depth": 200, "weight_variance": 4}, "Pass float64"),
        (torch.logspace(-15, 15, 500)[:, None], X[:, :1], {"activation": "tanh"}, "Normalise the inputs"),
    ],
)
def test_bad_input(x1, x2, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        nngp_kernel(x1, x2, **{"depth": 2, **RELU, **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [({"padding": 0}, "does not fit"), ({"stride": (1, 1)}, "one integer"), ({"padding": "x"}, "padding")],
)
def test_bad_filters(options, message):
    with pytest.raises(ValueError, match=message):
        convolutional_nngp_kernel(X[None], X[None], depth=2, **RELU, **options)


class NetworkKernel(DotProduct):
    def __call__(self, a, b=None):
        a, b = torch.as_tensor(a), torch.as_tensor(a if b is None else b)
        return nngp_kernel(a, b, depth=3, activation="relu", **VARIANCES).numpy()

    def diag(self, a):
        return self(a).diagonal().copy()


@pytest.mark.parametrize("outputs", [(), (3,)])
@pytest.mark.parametrize("kernel", [RBF(2.0), NetworkKernel()])
def test_the_posterior_is_scikit_learns(kernel, outputs, monkeypatch):
    monkeypatch.setattr(posterior, "_TEST_BLOCK", 70)
    x, y, x_test = examples(30, 4), torch.randn(30, *outputs, dtype=torch.float64), examples(90, 4)
    regressor = GaussianProcessRegressor(kernel, alpha=0.01, optimizer=None).fit(x.numpy(), y.numpy())
    mean, deviation = map(torch.as_tensor, regressor.predict(x_test.numpy(), return_std=True))
    found = gp_posterior(lambda a, b: torch.as_tensor(kernel(a.numpy(), b.numpy())), x, y, x_test, noise=0.01)
    torch.testing.assert_close(found.mean, mean)
    torch.testing.assert_close(found.variance, deviation.reshape(90, -1)[:, 0].square())


@pytest.mark.parametrize("outputs", [(), (3,)])
@pytest.mark.parametrize("tests", [0, 11])
def test_the_likelihood_and_the_full_covariance_are_those_of_a_dense_gaussian(outputs, tests, monkeypatch):
    monkeypatch.setattr(posterior, "_TEST_BLOCK", 4)
    kernel, x = partial(nngp_kernel, depth=2, **RELU), torch.randn(9 + tests, 4, dtype=torch.float64)
    y, joint = torch.randn(9, *outputs, dtype=torch.float64), kernel(x, x)
    joint[:9, :9] += 0.3 * torch.eye(9, dtype=torch.float64)
    prior = torch.distributions.MultivariateNormal(torch.zeros(9, dtype=torch.float64), joint[:9, :9])
    found = gp_posterior(kernel, x[:9], y, x[9:], noise=0.3, full_covariance=True)
    torch.testing.assert_close(found.log_marginal_likelihood, prior.log_prob(y.reshape(9, -1).T).sum())
    # Conditioning keeps a block of the joint precision.
    torch.testing.assert_close(found.covariance, joint.inverse()[9:, 9:].inverse(), atol=1e-6, rtol=0)
    assert torch.equal(found.covariance, found.covariance.T)
    assert torch.equal(found.covariance.diagonal(), found.variance)
    assert gp_posterior(kernel, x[:9], y, x[9:], noise=0.3).covariance is None


def test_the_posterior_interpolates_without_noise_and_refuses_duplicates():
    x, y, kernel = torch.randn(8, 4), torch.randn(8), partial(nngp_kernel, depth=2, **RELU)
    found = gp_posterior(kernel, x, y, x, noise=0)
    torch.testing.assert_close(found.mean, y.double())
    assert 0 <= found.variance.min() <= found.variance.max() < 1e-12
    with pytest.raises(ValueError, match="Raise `noise`"):
        gp_posterior(kernel, x[[0, 1, 0]], y[:3], x, noise=0)
    with pytest.raises(ValueError, match="`y_train` must be shaped"):
        gp_posterior(kernel, x, y[:3], x, noise=0)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1e-4, 1e-8])
def test_the_fashion_mnist_reference_value(noise, tmp_path):
    try:
        splits = data.load("fashion-mnist", Path(os.environ.get("DATA_DIR", tmp_path)))
    except RecipeError as error:
        pytest.skip(str(error))
    (x, labels), (x_test, test_labels) = splits.train.dataset[:1000], splits.test.dataset.tensors
    x, x_test = (functional.layer_norm(images.double(), (1, 28, 28), eps=0) for images in (x, x_test))
    found = gp_posterior(
        partial(nngp_kernel, depth=3, **RELU), x, functional.one_hot(labels) - 0.1, x_test, noise=noise
    )
    assert int((found.mean.argmax(1) == test_labels).sum()) == 8096
