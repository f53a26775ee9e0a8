"""Every public name gives the CPU's values on a second device. A new name needs a case here."""

import copy
import tempfile
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import lightning_bounds as lb
from tests.helpers.devices import HOST, assert_same, placed_on, trained
from tests.helpers.harness import Classifier, blobs
from tests.helpers.reports import Page, image_classifier, leaking_loaders

TAKE_NO_TENSORS = {
    *("CannotMeasureError", "ConfigurationError", "MonitorWarning", "RecordError", "UnsupportedModelError"),
    *("edge_of_chaos", "figures", "gather_supersamples", "mean_field", "summary_table"),
}
CASES = {}
TRAIN, VAL = blobs(32, 1), blobs(16, 2)
VARIANCES = {"depth": 2, "activation": "tanh", "weight_variance": 1.5, "bias_variance": 0.1}


def case(*names):
    """Registers a function from a device to results, which uses these public names."""

    def register(function):
        CASES[names] = function
        return function

    return register


class Net(nn.Module):
    """Has each kind of constant that is folded in float64: a divisor, a multiple, BatchNorm and an average."""

    def __init__(self):
        super().__init__()
        self.register_buffer("std", torch.linspace(1, 2, 6))
        self.offset = nn.Parameter(torch.rand(6))
        self.stem = nn.Sequential(nn.Conv1d(2, 5, 2, padding=1), nn.BatchNorm1d(5), nn.ReLU())
        self.head = nn.Sequential(nn.MaxPool1d(2), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(5, 3))

    def forward(self, x):
        return self.head(self.stem((x.add(self.offset, alpha=0.5) / self.std).view(-1, 2, 3)))


def problem(device):
    """A model, inputs, and the labels that it predicts."""
    torch.manual_seed(0)
    model, x = Net().eval(), VAL.tensors[0][:8]
    labels = model(x).argmax(1)
    return model.to(device), x.to(device), labels.to(device)


def records(device, callback, **options):
    data = DataLoader(TRAIN, 16), DataLoader(VAL, 16)
    return trained(device, Net, callback, **{"data": data, "max_epochs": 1, **options})


def monitored(monitor, options, device):
    # Without float64 this bound allows for more rounding: a share of the bound, and not of its logarithm.
    found, local = records(device, monitor(summary=False, **options)), "lipschitz_local/log10_upper"
    return [{key: 10**value if key == local else value for key, value in record.items()} for record in found]


def with_gradients(penalty, device):
    model, x, _ = problem(device)
    (value := penalty(model, x)).backward()
    assert value.device == device
    return value, [weight.grad for weight in model.parameters()]


MONITORS = {
    "BoundsMonitor": {"certified_radius": 0.01, "probe_size": 20, "group_by": lambda batch: batch[1] % 2},
    "ClassGapMonitor": {"every_n_train_steps": 1},
    "CrossLayerCorrelationMonitor": {},
    "ErrorBoundMonitor": {"certified_radius": 0.01},
    "PathNormMonitor": {"every_n_train_steps": 1},
    "RobustGapMonitor": {"epsilon": 0.1, "steps": 2, "input_range": None},
    "SignalPropagationMonitor": {},
}
for name, options in MONITORS.items():
    case(name)(partial(monitored, getattr(lb, name), options))
for name in (
    *("layer_correlations", "log10_lipschitz_bound", "log10_measured_slope", "log10_path_norm"),
    *("log10_l2_lipschitz_bound", "log10_quantization_bound", "log10_sharpness_bound", "path_magnitude_scores"),
):
    case(name)(lambda device, name=name: getattr(lb, name)(*problem(device)[:2]))
for name in ("cross_layer_penalty", "path_norm_penalty", "within_layer_penalty"):
    case(name)(partial(with_gradients, getattr(lb, name)))


@case("correlated_layers_kl")
def posterior_kl(device):
    moves = [torch.ones(size, device=device) for size in (2, 3)]
    return lb.correlated_layers_kl(moves, torch.tensor([1.0, 2.0]).to(device), [torch.full((2, 3), 0.1).to(device)])


@case("Finding")
def findings(device):
    records(device, monitor := lb.ClassGapMonitor(summary=False))
    return monitor.findings, monitor.examples("train"), monitor.examples("validation")


@case("PathMagnitudePruning")
def pruning(device):
    options = {"rewind_to_epoch": 0}, {"q": 2, "calibrated": True, "refresh_batch_norm": True}
    return [records(device, lb.PathMagnitudePruning(0.5, **own), max_epochs=2) for own in options]


@case("ClassGradientNoise")
def class_noise(device):
    records(device, callback := lb.ClassGradientNoise([0], 0.1, seed=0))
    return callback.last_std


@case("PacBayesMonitor", "Certificate", "snapshot_prior", "split_for_prior")
def certificate(device):
    torch.manual_seed(0)
    module = Classifier(Net()).to(device)
    parts = lb.split_for_prior(TensorDataset(*(column.to(device) for column in TRAIN.tensors)))
    prior = lb.snapshot_prior(module, trained_on=[])
    monitor = lb.PacBayesMonitor(prior=prior, scales=[0.03], fractions=[1.0], summary=False)
    history = records(device, monitor, module=lambda _: module)
    certified = monitor.certificate.network(module.to(device))
    return history, certified.state_dict(), [part.indices for part in parts]


@case("SupersampleExperiment")
def supersample(device):
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_epochs": 1, "pairs": 8, "runs": 2, "progress": False, "trainer_options": placed_on(device)}
        return lb.SupersampleExperiment(TRAIN, lambda: Classifier(Net()), folder, **options).run().supersamples


@case("audit")
def audit(device):
    model, weights = Classifier(problem(device)[0]), Classifier(Net()).state_dict()
    data = {"train_loader": DataLoader(TRAIN, 16), "test_loader": DataLoader(VAL, 16)}
    with tempfile.TemporaryDirectory() as folder:
        torch.save(weights, path := f"{folder}/weights.pt")
        (record,) = lb.audit(model, **data, checkpoints=path, progress=False, trainer_options=placed_on(device)).history
    assert all(weight.device == device for weight in model.parameters())
    return record | {"checkpoint": None}, model.state_dict()


@case("PathGraph")
def path_graph(device):
    model, x, _ = problem(HOST)
    graph = lb.PathGraph(model, x)
    model.to(device)
    return graph.log10_norm(2), graph.log10_lipschitz_bound(), graph.magnitude_scores()


@case("log10_path_metric_bound")
def path_metric(device):
    model, x, _ = problem(device)
    return lb.log10_path_metric_bound(model, Net().to(device), x)


@case("measure_quantization", "measure_sharpness")
def weight_changes(device):
    model, x, labels = problem(device)
    return lb.measure_quantization(model, x, quantize=3), lb.measure_sharpness(model, x, labels, radius=0.01, steps=2)


@case("rescale_neurons_")
def rescaling(device):
    model, x, _ = problem(device)
    return lb.rescale_neurons_(model, x), model.state_dict()


@case("certified_radii", "certified_accuracy", "generalization_bounds")
def margins(device):
    model, x, labels = problem(device)
    data = [(x, labels)]
    radii = lb.certified_radii(model, x, labels)
    return radii, lb.certified_accuracy(model, data, 0.01), lb.generalization_bounds(model, data)


@case("certify", "certified_loss", "log10_local_lipschitz_bound")
def around_examples(device):
    model, x, labels = problem(device)
    radii = torch.linspace(0, 2, 8).to(device)
    verdicts = [lb.certify(model, x, labels, radii, norm=n, method="splitting", effort=0.02) for n in ("linf", "l2")]
    verdicts.append(lb.certify(model, x, labels, x.abs(), input_range=(x - 1, 9), method="splitting", effort=0.02))
    loss = with_gradients(partial(lb.certified_loss, targets=labels, radius=0.1, input_range=(-9, 9)), device)
    flags = [(found.is_certified, found.is_broken) for found in verdicts]
    return flags, loss, 10 ** lb.log10_local_lipschitz_bound(model, x, radii)


@case("history_table")
def report(device):
    loaders = [
        DataLoader(TensorDataset(*(part.to(device) for part in own.dataset[:])), 20) for own in leaking_loaders()
    ]
    trained(device, lambda: image_classifier().net, monitor := lb.ClassGapMonitor(), data=loaders, max_epochs=1)
    pictures = Page(monitor.save_report("page.html")).pictures()
    return lb.history_table(monitor.history)["value"].tolist(), torch.tensor(np.array(pictures[:3]))


@case("projected_gradient_attack")
def attack(device):
    std = torch.full((6,), 2.0, device=device)
    return lb.projected_gradient_attack(*problem(device), torch.linspace(0, 2, 8).to(device), steps=2, std=std)


@cache
def registered_layer():
    class Asinh(nn.Module):
        def forward(self, x):
            return torch.asinh(x)

    lb.register_rule(torch.ops.aten.asinh)(lambda op: op.pointwise(op["self"], lipschitz=1.0, at_zero=0.0))
    return Asinh


@case("register_rule")
def own_rule(device):
    model, x, _ = problem(device)
    return lb.log10_path_norm(nn.Sequential(model, registered_layer()()), x)


@case("ClassCounts", "OutcomeCounts", "class_gaps")
def counts(device):
    metrics, tallies = [lb.ClassCounts(3).to(device) for _ in range(2)], [lb.OutcomeCounts() for _ in range(2)]
    for metric, tally, (x, labels) in zip(metrics, tallies, (TRAIN.tensors, VAL.tensors), strict=True):
        x, labels = x[:, :3].to(device), labels.to(device)
        metric(x, labels)
        tally.update(x, labels, groups=labels % 2)
    weights = torch.tensor([1.0, 2.0, 3.0]).to(device)
    gaps = partial(lb.class_gaps, train_class_sizes=weights, subtask_weights=weights)
    return copy.deepcopy(metrics[0]).compute(), gaps(*(m.totals() for m in metrics)), gaps(*tallies)


@case("class_cmi_bounds", "group_cmi_bounds", "class_kl_bound", "class_weight_cmi_bound")
def information(device):
    torch.manual_seed(0)
    predictions, labels, masks = (torch.randint(2, shape).to(device) for shape in ((4, 6, 2), (6, 2), (4, 6)))
    nats = torch.rand(6).to(device)
    by_group = lb.group_cmi_bounds(predictions, labels, masks, 1 - labels)
    formulas = lb.class_kl_bound(nats), lb.class_weight_cmi_bound(nats / 2, labels)
    by_class = lb.class_cmi_bounds(predictions, labels, masks, class_probabilities=nats.new_tensor([0.5, 0.5]))
    return by_class, by_class.error_bars(permutations=9), by_class.overall().error_bars(), by_group, formulas


@case("nngp_kernel", "convolutional_nngp_kernel", "gp_posterior")
def kernels(device):
    x, labels = (column[:6].to(device) for column in VAL.tensors)
    kernel, images = partial(lb.nngp_kernel, **VARIANCES), x.view(6, 2, 3)
    matrices = kernel(x, x[:2]), lb.convolutional_nngp_kernel(images, images, **VARIANCES)
    assert [matrix.device for matrix in matrices] == [device] * 2
    targets = functional.one_hot(labels[:4], 3).float()
    return matrices, lb.gp_posterior(kernel, x[:4], targets, x[4:], noise=0.1, full_covariance=True)


@case("init")
def initialisers(device):
    """A device draws other numbers, so only what holds for every draw is compared."""

    def weight():
        return torch.empty(4, 8, device=device)

    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)
    settings = lb.init.edge_of_chaos_(model, "tanh", ensemble="low_rank", keep_structure=True)
    filled = lb.init.normal_(weight()), lb.init.uniform_(weight()), model(torch.ones(1, 6, device=device))
    return (
        settings.weight_variance,
        [bool(tensor.isfinite().all() & (tensor.std() > 0)) for tensor in filled],
        torch.linalg.svdvals(lb.init.orthogonal_(weight()).cpu()),
        torch.linalg.matrix_rank(lb.init.low_rank_(weight(), 2).cpu()),
        lb.init.block_sparse_(weight(), 0.5).count_nonzero(),
    )


@pytest.fixture(autouse=True)
def same_noise_in_every_run(monkeypatch, seeded_noise):
    monkeypatch.setattr("lightning_bounds.pac_bayes.draws.fresh_generator", lambda: np.random.default_rng(0))


@cache
def on_the_cpu(names):
    return CASES[names](HOST)


@pytest.mark.parametrize("names", CASES, ids=lambda names: names[0])
def test_gives_the_cpus_values(names, device):
    assert_same(CASES[names](device), on_the_cpu(names))


def test_every_public_name_has_a_case_or_takes_no_tensors():
    assert sorted([*TAKE_NO_TENSORS, *(name for names in CASES for name in names)]) == sorted(lb.__all__)
