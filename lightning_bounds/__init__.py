"""Lightning callbacks for path-norm Lipschitz bounds, cross-layer correlation and per-class generalization gaps."""

from lightning_bounds import figures, init
from lightning_bounds.callbacks.bounds import BoundsMonitor
from lightning_bounds.callbacks.class_gap import ClassGapMonitor
from lightning_bounds.callbacks.class_noise import ClassGradientNoise
from lightning_bounds.callbacks.correlation import CrossLayerCorrelationMonitor
from lightning_bounds.callbacks.error_bound import ErrorBoundMonitor
from lightning_bounds.callbacks.pac_bayes import PacBayesMonitor
from lightning_bounds.callbacks.path_norm import PathNormMonitor
from lightning_bounds.callbacks.pruning import PathMagnitudePruning
from lightning_bounds.callbacks.robust_gap import RobustGapMonitor
from lightning_bounds.callbacks.signal_propagation import SignalPropagationMonitor
from lightning_bounds.classwise.cmi import class_cmi_bounds, group_cmi_bounds
from lightning_bounds.classwise.counts import ClassCounts
from lightning_bounds.classwise.formulas import class_kl_bound, class_weight_cmi_bound
from lightning_bounds.classwise.gaps import class_gaps
from lightning_bounds.classwise.tally import OutcomeCounts
from lightning_bounds.correlation.layers import layer_correlations
from lightning_bounds.correlation.penalty import cross_layer_penalty, within_layer_penalty
from lightning_bounds.correlation.posterior import correlated_layers_kl
from lightning_bounds.dashboard.tables import summary_table
from lightning_bounds.diagnosis.finding import Finding
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, MonitorWarning, UnsupportedModelError
from lightning_bounds.experiments.audit.audit import audit
from lightning_bounds.experiments.records import RecordError
from lightning_bounds.experiments.results import gather_supersamples
from lightning_bounds.experiments.supersample import SupersampleExperiment
from lightning_bounds.gaussian.criticality import edge_of_chaos, mean_field
from lightning_bounds.gaussian.kernels import convolutional_nngp_kernel, nngp_kernel
from lightning_bounds.gaussian.posterior import gp_posterior
from lightning_bounds.local.certify import certify
from lightning_bounds.local.lipschitz import log10_local_lipschitz_bound
from lightning_bounds.local.loss import certified_loss
from lightning_bounds.pac_bayes.certificate import Certificate
from lightning_bounds.pac_bayes.examples import split_for_prior
from lightning_bounds.paths.certified import certified_accuracy, certified_radii
from lightning_bounds.paths.generalization import generalization_bounds
from lightning_bounds.paths.path_graph import PathGraph, log10_lipschitz_bound, log10_path_norm, path_magnitude_scores
from lightning_bounds.paths.penalty import path_norm_penalty
from lightning_bounds.paths.rescaling import rescale_neurons_
from lightning_bounds.paths.weight_bounds import (
    log10_path_metric_bound,
    log10_quantization_bound,
    log10_sharpness_bound,
)
from lightning_bounds.program.lowering import register_rule
from lightning_bounds.quantities.pac_bayes.prior import snapshot_prior
from lightning_bounds.reporting.tidy import history_table
from lightning_bounds.robustness.attack import projected_gradient_attack
from lightning_bounds.robustness.slope import log10_measured_slope
from lightning_bounds.robustness.weight_changes import measure_quantization, measure_sharpness
from lightning_bounds.spectral.bound import log10_l2_lipschitz_bound

__all__ = [
    "BoundsMonitor",
    "CannotMeasureError",
    "Certificate",
    "ClassCounts",
    "ClassGapMonitor",
    "ClassGradientNoise",
    "ConfigurationError",
    "CrossLayerCorrelationMonitor",
    "ErrorBoundMonitor",
    "Finding",
    "MonitorWarning",
    "OutcomeCounts",
    "PacBayesMonitor",
    "PathGraph",
    "PathMagnitudePruning",
    "PathNormMonitor",
    "RecordError",
    "RobustGapMonitor",
    "SignalPropagationMonitor",
    "SupersampleExperiment",
    "UnsupportedModelError",
    "audit",
    "certified_accuracy",
    "certified_loss",
    "certified_radii",
    "certify",
    "class_cmi_bounds",
    "class_gaps",
    "class_kl_bound",
    "class_weight_cmi_bound",
    "convolutional_nngp_kernel",
    "correlated_layers_kl",
    "cross_layer_penalty",
    "edge_of_chaos",
    "figures",
    "gather_supersamples",
    "generalization_bounds",
    "gp_posterior",
    "group_cmi_bounds",
    "history_table",
    "init",
    "layer_correlations",
    "log10_l2_lipschitz_bound",
    "log10_lipschitz_bound",
    "log10_local_lipschitz_bound",
    "log10_measured_slope",
    "log10_path_metric_bound",
    "log10_path_norm",
    "log10_quantization_bound",
    "log10_sharpness_bound",
    "mean_field",
    "measure_quantization",
    "measure_sharpness",
    "nngp_kernel",
    "path_magnitude_scores",
    "path_norm_penalty",
    "projected_gradient_attack",
    "register_rule",
    "rescale_neurons_",
    "snapshot_prior",
    "split_for_prior",
    "summary_table",
    "within_layer_penalty",
]
