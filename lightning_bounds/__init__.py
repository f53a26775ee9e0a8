"""Lightning callbacks for path-norm Lipschitz bounds, cross-layer correlation and per-class generalization gaps."""

from lightning_bounds.callbacks.bounds import BoundsMonitor
from lightning_bounds.callbacks.class_gap import ClassGapMonitor
from lightning_bounds.callbacks.correlation import CrossLayerCorrelationMonitor
from lightning_bounds.callbacks.path_norm import PathNormMonitor
from lightning_bounds.callbacks.pruning import PathMagnitudePruning
from lightning_bounds.callbacks.writer import MonitorWarning
from lightning_bounds.classwise.counts import ClassCounts
from lightning_bounds.classwise.gaps import class_gaps
from lightning_bounds.classwise.tally import OutcomeCounts
from lightning_bounds.correlation.layers import layer_correlations
from lightning_bounds.dashboard import figures
from lightning_bounds.dashboard.tables import summary_table
from lightning_bounds.errors import CannotMeasureError, ConfigurationError, UnsupportedModelError
from lightning_bounds.paths.certified import certified_accuracy, certified_radii
from lightning_bounds.paths.generalization import generalization_bounds
from lightning_bounds.paths.lowering import register_rule
from lightning_bounds.paths.path_graph import PathGraph, log10_lipschitz_bound, log10_path_norm, path_magnitude_scores
from lightning_bounds.paths.penalty import path_norm_penalty
from lightning_bounds.paths.weight_bounds import (
    log10_path_metric_bound,
    log10_quantization_bound,
    log10_sharpness_bound,
)
from lightning_bounds.robustness.slope import log10_measured_slope

__all__ = [
    "BoundsMonitor",
    "CannotMeasureError",
    "ClassCounts",
    "ClassGapMonitor",
    "ConfigurationError",
    "CrossLayerCorrelationMonitor",
    "MonitorWarning",
    "OutcomeCounts",
    "PathGraph",
    "PathMagnitudePruning",
    "PathNormMonitor",
    "UnsupportedModelError",
    "certified_accuracy",
    "certified_radii",
    "class_gaps",
    "figures",
    "generalization_bounds",
    "layer_correlations",
    "log10_lipschitz_bound",
    "log10_measured_slope",
    "log10_path_metric_bound",
    "log10_path_norm",
    "log10_quantization_bound",
    "log10_sharpness_bound",
    "path_magnitude_scores",
    "path_norm_penalty",
    "register_rule",
    "summary_table",
]
