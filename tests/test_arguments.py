"""Every public argument takes NumPy's and torch's numbers, and any iterable of names, as it takes Python's own."""

import dataclasses
import inspect
import re
import tempfile
from collections.abc import Mapping
from functools import cache, partial

import numpy as np
import pytest
import torch
from rich.console import Console
from torch.utils.data import DataLoader

import lightning_bounds as lb
from lightning_bounds.experiments.identity import learner_settings
from tests.released.interface import public_objects
from tests.released.training import Classifier, examples, fit, mlp, normalised_mlp

X, Y, GROUPS = examples(24, 1).tensors
NAMES = ["cat", "dog", "fox"]


def to_numpy(value):
    if isinstance(value, dict):
        return {to_numpy(key): to_numpy(entry) for key, entry in value.items()}
    array = np.array(value)
    return (array.astype(np.float32) if array.dtype == float else array)[()]


def to_tensor(value):
    if isinstance(value, dict):
        return {to_tensor(key): to_tensor(entry) for key, entry in value.items()}
    return value if np.array(value).dtype.kind == "U" else torch.tensor(value)


def to_generator(value):
    """Of NumPy's values. Of those, a float64 passes for a Python float, and yet no checkpoint can hold it."""
    if isinstance(value, list | tuple):
        return (entry for entry in np.array(value))
    return value if isinstance(value, dict) else np.array(value)[()]


def with_types(value):
    """The value in a form that is equal to another only if all the types inside are, too."""
    if dataclasses.is_dataclass(value):
        return with_types(vars(value))
    if isinstance(value, Mapping):
        return with_types(list(value.items()))
    if isinstance(value, list | tuple):
        return [with_types(entry) for entry in value]
    return type(value), repr(value.tolist() if isinstance(value, torch.Tensor) else value)


def trained(callback_class, **arguments):
    callback = callback_class(**arguments)
    identity = learner_settings(Classifier(), {"callbacks": [callback]})
    weights = fit(callback).model.state_dict()
    return callback.state_key, identity, callback.state_dict(), getattr(callback, "notes", None), weights


def certified(**arguments):
    """The noise is fresh in each run, so only what does not depend on it can be compared."""
    monitor = lb.PacBayesMonitor(**arguments)
    fit(monitor)
    torch.save(monitor.state_dict(), "state.pt")
    torch.load("state.pt", weights_only=True)
    fields = {name: type(value) for name, value in vars(monitor.certificate).items()}
    return monitor.state_key, fields, [(list(r), r["pac_bayes/prior_error_upper"]) for r in monitor.history]


def audited(**arguments):
    data = {"train_loader": DataLoader(examples(24, 1), 24), "test_loader": DataLoader(examples(12, 2), 12)}
    (own,) = lb.audit(Classifier(), **data, progress=False, **arguments).checkpoints
    return own.record, own.notes


def experiment(**arguments):
    options = {"max_epochs": 2, "runs": 2, "progress": False, "trainer_options": {"accelerator": "cpu"}, **arguments}
    return lb.SupersampleExperiment(examples(24, 1), Classifier, tempfile.mkdtemp(dir="."), **options)


def stored_by(own, **arguments):
    own.train(**arguments)
    files = sorted(own.folder.glob("*.npz"))
    return [(file.name, {name: array.tobytes() for name, array in np.load(file).items()}) for file in files]


def experiment_results(**arguments):
    own = experiment(**arguments)
    return stored_by(own), own.gather()


def gathered(**arguments):
    own = experiment()
    own.train()
    return lb.gather_supersamples(own.folder, **arguments)


@cache
def results():
    return experiment(class_names=NAMES).run()


def counts(counts_class=lb.OutcomeCounts, rows=slice(None), **arguments):
    counter = counts_class(**arguments)
    counter.update(X[rows, :3], Y[rows])
    return counter


def table(**arguments):
    monitor = lb.ClassGapMonitor(summary=False)
    fit(monitor)
    with (console := Console()).capture() as printed:
        console.print(lb.summary_table(monitor.history, **arguments))
    return printed.get()


def on_model(function, *inputs, build=mlp):
    return lambda **arguments: function(build().double(), *inputs, **arguments)


def on_box(function, *inputs):
    return on_model(function, *inputs, build=normalised_mlp)


def on_matrix(function):
    return lambda **arguments: function(torch.empty(8, 8), **arguments)


def on_graph(method, build=mlp):
    return lambda **arguments: method(lb.PathGraph(build().double(), X[:1]), **arguments)


def initialised(**arguments):
    model = mlp()
    lb.init.edge_of_chaos_(model, **arguments)
    return model.state_dict()


PAIRS = torch.randint(3, (5, 12, 2), generator=torch.Generator().manual_seed(0))
SUPERSAMPLE = PAIRS[1:], PAIRS[0], PAIRS[1:, :, 0] % 2
LOADER = DataLoader(torch.utils.data.TensorDataset(X, Y), 12)
IMAGES = X.view(2, 3, 4, 4)

SHARED = {"submodule": "net", "every_n_epochs": 2, "prefix": "a/", "on_unsupported": "raise", "summary": False}
SHARED |= {"time_budget": 0.5}
BY_STEPS = {"every_n_train_steps": 3}
LABELS = {"class_names": NAMES, "ignore_index": -1}
CLASS_GAP = {**LABELS, "probe_size": 30, "group_by": 2, "group_names": ["day", "night"], "subtask_weights": [1, 0, 3]}
PATHS = {"class_names": NAMES, "track_weights": True, "certified_radius": 2**-7, "certified_effort": 0.5}
PATHS |= {"input_range": (0.0, 1.0), "mean": 0.0, "std": 1.0}
ATTACK = {"epsilon": 0.125, "norm": "l2", "input_range": (0.0, 1.0), "steps": 2, "restarts": 1}
UNITS = {"mean": 0.0, "std": 1.0}
VARIANCES = {"activation": "relu", "weight_variance": 1.5, "bias_variance": 0.25}
NOISE = {"std": 0.5, "seed": 3, "reduction": "mean", "submodule": "net", **LABELS}
PRUNING = {"amount": 0.5, "rewind_to_epoch": 0, "submodule": "net", "prefix": "a/"}
GRID = {"delta": 0.125, "max_examples": 50, "scales": [2**-5, 2**-4], "fractions": [0.5, 1.0], "prior": "start"}
RUNS = {"max_epochs": 2, "pairs": 8, "runs": 2, "supersamples": 1, "batch_size": 4, "prediction_batch_size": 5}
EXPERIMENT = {**RUNS, "seed": 3, "class_names": NAMES, "every_n_epochs": 2, "submodule": "net", "progress": False}

# By public name: how to call it, then sets of plain arguments. Every float is exact in float32.
CALLS = {
    "BoundsMonitor": (partial(trained, lb.BoundsMonitor), SHARED, BY_STEPS | CLASS_GAP | PATHS),
    "ClassGapMonitor": (
        partial(trained, lb.ClassGapMonitor),
        SHARED | CLASS_GAP,
        BY_STEPS | {"class_names": NAMES, "subtask_weights": {1: 0.5, "fox": 2}},
    ),
    "PathNormMonitor": (partial(trained, lb.PathNormMonitor), SHARED, BY_STEPS | PATHS),
    "CrossLayerCorrelationMonitor": (partial(trained, lb.CrossLayerCorrelationMonitor), SHARED, BY_STEPS),
    "SignalPropagationMonitor": (partial(trained, lb.SignalPropagationMonitor), SHARED, BY_STEPS),
    "RobustGapMonitor": (
        partial(trained, lb.RobustGapMonitor),
        SHARED | LABELS | ATTACK | UNITS | {"probe_size": 20},
        BY_STEPS | {"epsilon": 0.125, "steps": 1, "mean": [0.0] * 4, "std": [1.0] * 4, "input_range": "auto"},
    ),
    "correlated_layers_kl": (
        partial(lb.correlated_layers_kl, [torch.ones(2), torch.ones(3)]),
        {"noise": 0.5, "correlations": [0.125]},
        {"noise": [0.5, 2.0], "correlations": [0.125]},
    ),
    "ErrorBoundMonitor": (
        partial(trained, lb.ErrorBoundMonitor),
        SHARED | LABELS | {"delta": 0.125, "probe_size": 30},
        BY_STEPS | {name: value for name, value in PATHS.items() if name != "track_weights"},
    ),
    "PacBayesMonitor": (certified, SHARED | LABELS | GRID, BY_STEPS | {"scales": 2**-5, "fractions": 1.0}),
    "PathMagnitudePruning": (
        partial(trained, lb.PathMagnitudePruning),
        PRUNING | {"after_epochs": 1},
        {"after_epochs": [0, 1], "q": 2.0, "calibrated": True, "refresh_batch_norm": True},
    ),
    "ClassGradientNoise": (
        partial(trained, lb.ClassGradientNoise),
        *(NOISE | {"classes": classes} for classes in (1, [2, 0], "dog", ["fox", "cat"])),
    ),
    "SupersampleExperiment": (experiment_results, EXPERIMENT),
    "SupersampleExperiment.train": (lambda **given: stored_by(experiment(), **given), {"job": 1, "jobs": 2}),
    "gather_supersamples": (gathered, {"class_names": NAMES}),
    "SupersampleResults.class_bounds": (
        lambda **given: results().class_bounds(**given),
        {"epoch": 1, "metric": "error"},
    ),
    "SupersampleResults.group_bounds": (lambda **given: results().group_bounds(GROUPS, **given), {"epoch": 1}),
    "SupersampleResults.subtask_bounds": (
        lambda **given: results().subtask_bounds(**given),
        {"subtask_weights": [1.0, 0.0, 3.0], "epoch": 1},
        {"subtask_weights": {1: 0.5, "fox": 2}},
    ),
    "ClassCounts": (lambda **given: counts(lb.ClassCounts, **given).totals(), {"num_classes": 3, "ignore_index": 1}),
    "OutcomeCounts": (lambda **given: counts(**given).totals(), {"multilabel": False, "ignore_index": 1}),
    "class_gaps": (
        lambda **given: lb.class_gaps(counts(rows=slice(12)), counts(rows=slice(12, None)), **given),
        {"train_class_sizes": [10, 20, 30], "subtask_weights": [1.0, 0.0, 3.0], "confidence": 0.875},
    ),
    "class_cmi_bounds": (
        partial(lb.class_cmi_bounds, *SUPERSAMPLE),
        {"metric": "error", "num_classes": 4, "class_probabilities": [0.25] * 4, "seed": 3},
    ),
    "group_cmi_bounds": (partial(lb.group_cmi_bounds, *SUPERSAMPLE, PAIRS[0] % 2), {"num_groups": 3, "seed": 3}),
    "class_kl_bound": (partial(lb.class_kl_bound, X[0]), {"sigma": 0.25}),
    "class_weight_cmi_bound": (partial(lb.class_weight_cmi_bound, X.view(-1)[:12], PAIRS[0]), {"num_classes": 4}),
    "summary_table": (table, {"max_classes": 2, "notes": ["One note.", "Another."]}),
    "PathGraph.log10_norm": (on_graph(lb.PathGraph.log10_norm), {"q": 2.0, "r": 1.5}),
    "PathGraph.log10_lipschitz_bound": (
        on_graph(lb.PathGraph.log10_lipschitz_bound, normalised_mlp),
        {"input_bound": 1.5},
    ),
    "PathGraph.magnitude_scores": (on_graph(lb.PathGraph.magnitude_scores), {"q": 2.0, "calibrated": True}),
    "path_magnitude_scores": (on_model(lb.path_magnitude_scores, X[:1]), {"q": 2.0, "calibrated": True}),
    "log10_path_norm": (on_model(lb.log10_path_norm, X[:1]), {"q": 2.0, "r": 1.5}, {"q": 3}),
    "log10_lipschitz_bound": (on_box(lb.log10_lipschitz_bound, X[:1]), {"input_bound": 1.5}),
    "log10_quantization_bound": (on_model(lb.log10_quantization_bound, X[:1]), {"quantize": 4, "input_bound": 1.5}),
    "log10_sharpness_bound": (
        on_model(lb.log10_sharpness_bound, X[:1]),
        {"rho": 0.125, "radius": 0.25, "input_bound": 1.5, "loss_lipschitz": 3.0},
    ),
    "measure_quantization": (on_model(lb.measure_quantization, X), {"quantize": 4, "input_bound": 1.5}),
    "measure_sharpness": (
        on_model(lb.measure_sharpness, X, Y),
        {"rho": 0.125, "radius": 0.25, "steps": 2, "input_bound": 1.5, "loss_lipschitz": 3.0},
    ),
    "rescale_neurons_": (on_model(lb.rescale_neurons_, X), {"decades": 1.5, "layers": ["0"], "seed": 3}),
    "certified_radii": (on_box(lb.certified_radii, X, Y), {"input_bound": 1.5}),
    "certified_accuracy": (on_box(lb.certified_accuracy, LOADER), {"radius": 2**-20, "input_bound": 1.5}),
    "generalization_bounds": (on_model(lb.generalization_bounds, LOADER), {"margin": 0.375, "input_bound": 1.5}),
    "projected_gradient_attack": (on_model(lb.projected_gradient_attack, X, Y), ATTACK | UNITS | {"seed": 3}),
    "certify": (
        on_model(lb.certify, X, Y),
        {"radius": 0.125, "norm": "l2", "input_range": (0.0, 1.0), "method": "splitting", "effort": 0.0625},
    ),
    "certified_loss": (on_model(lb.certified_loss, X, Y), {"radius": 0.125, "input_range": (0.0, 1.0)}),
    "log10_local_lipschitz_bound": (
        on_model(lb.log10_local_lipschitz_bound, X),
        {"radius": 0.125, "input_range": (0.0, 1.0)},
    ),
    "split_for_prior": (
        lambda **given: [part.indices for part in lb.split_for_prior(examples(24, 1), **given)],
        {"prior_share": 0.25, "seed": 3},
    ),
    "audit": (
        audited,
        {"delta": 0.25, "class_names": NAMES, "probe_size": 12, "ignore_index": 9, "certified_radius": 0.0078125}
        | {"certified_effort": 0.5, "input_range": (0, 1), "mean": [0.0] * 4, "std": 1.0},
    ),
    "edge_of_chaos": (lb.edge_of_chaos, {"activation": "tanh", "bias_variance": 0.25}),
    "mean_field": (lb.mean_field, VARIANCES | {"initial_variance": 0.5}),
    "nngp_kernel": (partial(lb.nngp_kernel, X, X), VARIANCES | {"depth": 2}),
    "convolutional_nngp_kernel": (
        partial(lb.convolutional_nngp_kernel, IMAGES, IMAGES),
        VARIANCES | {"depth": 1, "kernel_size": 2, "stride": 2, "padding": 1, "dilation": 1},
        VARIANCES | {"depth": 1, "kernel_size": (2, 3), "stride": (1, 1), "padding": "same", "dilation": (2, 1)},
    ),
    "gp_posterior": (partial(lb.gp_posterior, lambda a, b: a @ b.T, X, X[:, :1], X[:2]), {"noise": 0.25}),
    "init.LowRank": (lambda **given: lb.init.LowRank(**given).right_inverse(X), {"shape": (24, 4), "rank": 2}),
    "init.normal_": (on_matrix(lb.init.normal_), {"weight_variance": 1.5}),
    "init.uniform_": (on_matrix(lb.init.uniform_), {"weight_variance": 1.5}),
    "init.orthogonal_": (on_matrix(lb.init.orthogonal_), {"weight_variance": 1.5}),
    "init.low_rank_": (on_matrix(lb.init.low_rank_), {"weight_variance": 1.5, "rank": 2}),
    "init.block_sparse_": (on_matrix(lb.init.block_sparse_), {"weight_variance": 1.5, "density": 0.5}),
    "init.edge_of_chaos_": (
        initialised,
        VARIANCES | {"ensemble": "block_sparse", "density": 0.5, "keep_structure": False},
        {"activation": "tanh", "ensemble": "low_rank", "rank_fraction": 0.5},
    ),
}
CASES = [
    pytest.param(call, arguments, id=f"{name}-{number}")
    for name, (call, *sets) in CALLS.items()
    for number, arguments in enumerate(sets)
]


@pytest.mark.parametrize(("call", "arguments"), CASES)
def test_other_kinds_of_values_give_the_same_result(call, arguments):
    def result(convert):
        torch.manual_seed(0)
        return with_types(call(**{name: convert(value) for name, value in arguments.items()}))

    expected = result(lambda value: value)
    for convert in (to_numpy, to_tensor, to_generator):
        assert result(convert) == expected, convert.__name__


def takes_numbers_or_names(parameter):
    own = re.sub(
        r"Callable\[.*\]|Mapping\[str, (typing\.)?Any\]|dict\[str, (typing\.)?Any\]", "", str(parameter.annotation)
    )
    return re.search(r"\b(int|float|Sequence\[str\]|Iterable\[str\])", own) is not None


def test_the_table_has_every_argument_that_takes_numbers_or_names():
    missing = []
    for name, value in public_objects().items():
        # Results and errors are built by the package.
        if (
            callable(value)
            and value not in (lb.Certificate, lb.Finding)
            and not (inspect.isclass(value) and issubclass(value, Exception))
        ):
            tried = {argument for arguments in CALLS.get(name, [])[1:] for argument in arguments}
            wanted = filter(takes_numbers_or_names, inspect.signature(value).parameters.values())
            missing += [f"{name}({parameter.name}=)" for parameter in wanted if parameter.name not in tried]
    assert not missing, f"Add these to CALLS: {missing}"


@pytest.mark.parametrize(
    ("build", "name", "values"),
    [
        (lb.BoundsMonitor, "probe_size", [np.float64(50), np.True_, torch.tensor(True), np.array([5]), np.int64(0)]),
        (lb.BoundsMonitor, "ignore_index", [np.float32(1), np.str_("1"), torch.tensor([1, 2])]),
        (lb.BoundsMonitor, "certified_radius", [np.float32("nan"), np.True_, np.str_("1"), torch.ones(2), np.ones(0)]),
        (lb.BoundsMonitor, "certified_radius", [torch.tensor(-1.0), np.complex64(1), np.float16("inf")]),
        (lb.BoundsMonitor, "class_names", [np.str_("abc"), np.array("abc"), {"a"}, frozenset("a"), {0: "a"}, b"a", 3]),
        (lb.PacBayesMonitor, "delta", [np.float32(0), torch.tensor(1.0)]),
        (lb.PathMagnitudePruning, "after_epochs", [np.array([2, 1]), np.array([1.5]), iter([]), np.ones((2, 2), int)]),
        (partial(lb.ClassGradientNoise, std=1), "classes", [np.array([True]), torch.tensor(0.5), iter([])]),
    ],
)
def test_wrong_values_of_any_kind_are_refused_by_name(build, name, values):
    for value in values:
        with pytest.raises(lb.ConfigurationError, match=f"`{name}`"):
            build(**{name: value})


def test_the_trainers_options_reach_a_supersample_record_as_plain_values():
    options = {"accelerator": "cpu", "gradient_clip_val": 0.5, "max_steps": 9}
    plain, other = (stored_by(experiment(trainer_options=given)) for given in (options, to_tensor(options)))
    assert plain == other
