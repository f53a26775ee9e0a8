"""Every logged key, with its kind and meaning. docs/keys.md is checked against this table."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Key:
    """A headline key is a whole tag. A detail key ends in `/<class>`, `/<layer>` or `/<pair>`."""

    name: str
    kind: Literal["bound", "measurement", "diagnostic"]
    meaning: str

    @property
    def is_headline(self) -> bool:
        return not self.name.endswith(">")


def _with_interval(name: str, meaning: str) -> list[Key]:
    ends = {"": meaning, "_low": f"lower end of the 95% interval of {meaning}"}
    ends["_high"] = f"upper end of the 95% interval of {meaning}"
    stem, *rest = name.partition("/<")
    return [Key("".join([stem, end, *rest]), "measurement", text) for end, text in ends.items()]


def _of_supersample_bound(name: str) -> list[Key]:
    return [
        *_with_interval(f"supersample_{name}/<class>", "the estimate of a bound on the class's gap"),
        Key(f"supersample_{name}_p_value/<class>", "measurement", "the chance of that estimate under permuted masks"),
        Key(f"supersample_{name}_spread/<class>", "measurement", "its standard deviation over the supersamples"),
        Key(f"supersample_{name}_permuted/<class>", "diagnostic", "the estimate under permuted masks: its bias"),
    ]


KINDS = {
    "bound": "proved, although it may be far from tight",
    "measurement": "observed on a sample, and so with a sampling error",
    "diagnostic": "suggested by theory, and guarantees nothing",
}
KEYS = (
    Key("class_gap/worst", "measurement", "the largest of the classes' gaps: validation error minus training error"),
    Key("class_gap/mean", "measurement", "validation error minus training error, averaged over the classes"),
    Key("class_gap/overall", "measurement", "validation error minus training error, over all examples"),
    Key("class_gap/reweighted", "measurement", "the overall gap if training had the class frequencies of validation"),
    Key("class_gap/outliers", "measurement", "number of classes whose gap differs from the typical one beyond chance"),
    Key("class_error/worst", "measurement", "the highest validation error of any class"),
    *_with_interval("loss_gap/overall", "a regression's validation loss minus its training loss"),
    Key("loss_gap/train", "measurement", "a regression's training loss per example, in the step's own loss"),
    Key("loss_gap/validation", "measurement", "a regression's validation loss per example, in the step's own loss"),
    Key("loss_gap/baseline", "measurement", "a regression's training loss if it always predicted the mean target"),
    Key("group_gap/worst", "measurement", "largest group's validation error minus training error"),
    Key("subtask_gap/error", "measurement", "the classes' gaps, averaged with the sub-task's weights"),
    Key("subtask_gap/error_low", "measurement", "lower end of the sub-task gap's 95% interval"),
    Key("subtask_gap/error_high", "measurement", "upper end of the sub-task gap's 95% interval"),
    Key("subtask_gap/to_training", "measurement", "the sub-task's validation error minus the whole training error"),
    Key(
        "lipschitz/log10_upper",
        "bound",
        "log10 of the most that float32 logits (l1) change per unit of input (l-infinity)",
    ),
    Key("lipschitz/log10_upper_on_box", "bound", "log10 of the largest possible slope, for inputs in the data's box"),
    Key("lipschitz/box", "measurement", "the Lipschitz bound holds for inputs with no entry above this in size"),
    Key("lipschitz/log10_measured", "measurement", "log10 of the steepest slope found on training examples"),
    Key("lipschitz_l2/log10_upper", "bound", "log10 of the most that float32 logits change per unit of input, in l2"),
    Key("lipschitz_l2/log10_measured", "measurement", "log10 of the steepest l2 slope found on training examples"),
    Key("lipschitz_local/log10_upper", "bound", "log10 of the largest possible slope near a few training examples"),
    Key("lipschitz_local/log10_measured", "measurement", "log10 of the steepest slope found near the same examples"),
    Key("path_norm/log10_l1", "bound", "log10 of the l1 path-norm, a looser limit on the slope"),
    Key("path_norm/log10_l2", "diagnostic", "log10 of the l2 path-norm, a measure of the network's complexity"),
    Key("path_metric/log10_upper", "bound", "log10 of the distance in paths since the last measurement"),
    Key(
        "path_metric/flipped_signs", "measurement", "share of the weights whose sign changed since the last measurement"
    ),
    Key("output_change/log10_upper", "bound", "log10 of how far the logits can have moved since the last measurement"),
    Key("output_change/box", "measurement", "the bound on the logits' move holds for inputs with no entry above this"),
    Key("output_change/log10_measured", "measurement", "log10 of how far the logits moved since the last measurement"),
    Key("certified/accuracy", "bound", "validation accuracy that no attack within the radius can lower, in float32"),
    Key("certified/attacked_accuracy", "measurement", "validation accuracy under attack; a stronger one may lower it"),
    Key("certified/clean_accuracy", "measurement", "validation accuracy without an attack"),
    Key("pruning/sparsity", "measurement", "share of the prunable weights that is gone"),
    Key("pruning/log10_output_change_upper", "bound", "log10 of how far a pruning step can have moved the logits"),
    Key("pruning/box", "measurement", "the bound on a pruning step holds for inputs with no entry above this"),
    Key("pruning/log10_output_change_measured", "measurement", "log10 of how far a pruning step moved the logits"),
    Key("cross_layer/alignment", "diagnostic", "how alike adjacent layers arrange their shared units; 0 is chance"),
    Key("cross_layer/alignment_spread", "diagnostic", "the mean alignment's standard deviation under shuffled units"),
    Key("cross_layer/pearson", "diagnostic", "signed correlation of adjacent layers, averaged over the pairs"),
    Key("cross_layer/pearson_spread", "diagnostic", "that correlation's standard deviation under shuffled units"),
    Key("within_layer/correlation", "diagnostic", "absolute cosine between a layer's units, averaged over the layers"),
    Key("within_layer/correlation_chance", "diagnostic", "the cosine within layers by chance, under shuffled signs"),
    Key("cross_layer/kl", "diagnostic", "what the correlation of adjacent layers adds to a KL, summed over the pairs"),
    Key("cross_layer/kl_chance", "diagnostic", "what adjacent layers add to a KL by chance, under shuffled units"),
    Key("within_layer/kl", "diagnostic", "what the correlation within layers adds to a KL, summed over the layers"),
    Key("within_layer/kl_chance", "diagnostic", "what the layers' own units add to a KL by chance: shuffled signs"),
    Key("error_bound/upper", "bound", "true error of the weights as they are"),
    Key("error_bound/robust_upper", "bound", "true error under any attack within the radius, in float32"),
    Key("error_bound/measured", "measurement", "error on the held-out examples that count for the bound"),
    Key("pac_bayes/error_upper", "bound", "true error of the certified network"),
    Key("pac_bayes/prior_error_upper", "bound", "true error of the prior itself"),
    Key("pac_bayes/error_measured", "measurement", "the certified network's error on the certifying examples"),
    Key("pac_bayes/margin_bound", "diagnostic", "margin bound on the trained weights, with its condition only sampled"),
    Key("pac_bayes/margin_bound_correlated", "diagnostic", "the margin bound with adjacent layers' correlation in it"),
    *_with_interval("robust/gap", "validation error minus training error, under attack"),
    Key("robust/validation_risk", "measurement", "validation error under attack; a stronger one may find more"),
    Key("robust/train_risk", "measurement", "training error under attack; a stronger one may find more"),
    Key("robust/gap_upper", "bound", "validation error minus training error, under the strongest attack"),
    Key("robust/train_risk_lower", "bound", "the least that the training error under the strongest attack can be"),
    Key("error_bound/robust_gap_upper", "bound", "true error minus training error, under the strongest attack"),
    *_with_interval("robust/natural_gap", "validation minus training error on the attack's examples, without it"),
    Key("robust/natural_validation_risk", "measurement", "validation error on the attack's examples, without it"),
    Key("robust/natural_train_risk", "measurement", "training error on the attack's examples, without it"),
    Key("robust/turned_validation_risk", "measurement", "share of validation that is correct until it is attacked"),
    Key("robust/turned_train_risk", "measurement", "share of training that is correct until it is attacked"),
    Key("signal/log10_variance_growth", "measurement", "log10 of the last layer's variance over the first's"),
    Key("signal/correlation", "measurement", "mean cosine between two examples at the last layer; 1 means alike"),
    Key("signal/log10_gradient_growth", "measurement", "log10 of a squared gradient's growth from last layer to first"),
    Key("signal/chi", "measurement", "a squared gradient's growth per layer: below 1 it vanishes, above 1 it explodes"),
    *_with_interval("class_gap_error/<class>", "validation error minus training error"),
    *_with_interval("class_gap_loss/<class>", "validation cross-entropy minus training cross-entropy"),
    *_with_interval("class_gap_recall/<class>", "training recall minus validation recall"),
    *_with_interval("class_gap_specificity/<class>", "training specificity minus validation specificity"),
    Key("class_error_train/<class>", "measurement", "one class's training error"),
    Key("class_error_validation/<class>", "measurement", "one class's validation error"),
    Key("class_examples_train/<class>", "measurement", "the number of examples behind its training error"),
    Key("class_examples_validation/<class>", "measurement", "the number of examples behind its validation error"),
    Key("class_confusion_train/<pair>", "measurement", "share of a class's training examples taken for another"),
    Key("class_confusion_validation/<pair>", "measurement", "share of its validation examples taken for the other"),
    Key("class_gap_typical/<name>", "measurement", "the median of the classes' error gaps"),
    Key("class_gap_outlier/<class>", "measurement", "1 or -1 where the gap is above or below the typical one, else 0"),
    *_with_interval("group_gap_error/<group>", "one group's validation error minus training error"),
    *_with_interval("group_gap_loss/<group>", "one group's gap in cross-entropy, or in a regression's loss"),
    Key(
        "class_gap_probe/<property>", "measurement", "the training side's number of examples, and 1 if it is augmented"
    ),
    Key("lipschitz_log10_growth/<layer>", "diagnostic", "log10 of the factor by which a layer raises the bound"),
    Key("lipschitz_l2_log10_growth/<layer>", "diagnostic", "log10 of the factor by which a layer raises the l2 bound"),
    Key("certified_accuracy/<class>", "bound", "certified accuracy of one class, for the network run in float32"),
    Key("certified_attacked_accuracy/<class>", "measurement", "one class's validation accuracy under attack"),
    Key("certified_clean_accuracy/<class>", "measurement", "one class's validation accuracy without an attack"),
    Key("cross_layer_alignment/<pair>", "diagnostic", "alignment (debiased CKA) of one pair of layers; 0 is chance"),
    Key("cross_layer_pearson/<pair>", "diagnostic", "signed correlation of one pair"),
    Key("within_layer_correlation/<layer>", "diagnostic", "absolute cosine between one layer's units"),
    Key("cross_layer_kl/<pair>", "diagnostic", "what one pair's correlation adds to a KL"),
    Key("within_layer_kl/<layer>", "diagnostic", "what the correlation within one layer adds to a KL"),
    Key("cross_layer_alignment_spread/<pair>", "diagnostic", "its alignment's standard deviation under shuffled units"),
    Key("cross_layer_alignment_p_value/<pair>", "diagnostic", "the chance that shuffled units are as aligned"),
    Key("cross_layer_pearson_spread/<pair>", "diagnostic", "its correlation's standard deviation under shuffled units"),
    Key("cross_layer_kl_chance/<pair>", "diagnostic", "what one pair adds to a KL by chance"),
    Key("within_layer_correlation_chance/<layer>", "diagnostic", "the cosine between one layer's units by chance"),
    Key("within_layer_kl_chance/<layer>", "diagnostic", "what one layer adds to a KL by chance"),
    Key("units_examined/<layer>", "diagnostic", "the units looked at in a layer that could be narrower"),
    Key("units_dead/<layer>", "diagnostic", "how many of them have a nearly constant effect"),
    Key("units_duplicate/<layer>", "diagnostic", "how many of them nearly repeat another"),
    Key("pac_bayes_margin_kl/<property>", "diagnostic", "the margin bound's KL, with and without the correlation"),
    Key("error_bound_upper/<class>", "bound", "true error of the weights as they are, on one class"),
    Key("error_bound_measured/<class>", "measurement", "one class's error on the examples that count for its bound"),
    Key("error_bound_examples/<class>", "measurement", "the number of those examples"),
    Key("error_bound_basis/<property>", "measurement", "what the error bound counted and compared"),
    Key("pac_bayes_error_upper/<class>", "bound", "true error of the certified network on one class"),
    Key("pac_bayes_draw_upper/<property>", "bound", "true error of the latest draw, which may be worse than the best"),
    Key("pac_bayes_draw/<property>", "measurement", "how the latest network was drawn, and its measured error"),
    *_with_interval("robust_gap/<class>", "one class's error gap under attack"),
    Key("robust_validation_risk/<class>", "measurement", "one class's validation error under attack"),
    Key("robust_train_risk/<class>", "measurement", "one class's training error under attack"),
    *_with_interval("robust_natural_gap/<class>", "one class's error gap on the attack's examples, without it"),
    Key("robust_natural_validation_risk/<class>", "measurement", "one class's validation error without attack"),
    Key("robust_natural_train_risk/<class>", "measurement", "one class's training error without attack"),
    Key("robust_probe/<property>", "measurement", "the numbers of attacked examples, and 1 if they are augmented"),
    Key("signal_log10_variance/<layer>", "measurement", "log10 of the mean square of a layer's output"),
    Key("signal_correlation/<layer>", "measurement", "mean cosine between two examples at a layer's output"),
    Key("signal_log10_gradient/<layer>", "measurement", "log10 of a squared gradient's growth back to a layer"),
    Key("signal_predicted/<name>", "diagnostic", "what an infinitely wide network would have at initialisation"),
    Key("signal_log10_variance_predicted/<layer>", "diagnostic", "a layer's log10 variance at infinite width"),
    Key("signal_correlation_predicted/<layer>", "diagnostic", "a layer's cosine between examples at infinite width"),
    Key("signal_log10_gradient_predicted/<layer>", "diagnostic", "a layer's log10 gradient growth at infinite width"),
    Key("supersample_overall/<name>", "measurement", "a supersample value over all classes together"),
    *_with_interval("supersample_gap/<class>", "held-out error minus training error, over the runs"),
    Key("supersample_gap_spread/<class>", "measurement", "the gap's standard deviation over the supersamples"),
    *(key for name in ("delta_cmi", "e_cmi", "f_cmi") for key in _of_supersample_bound(name)),
)
HEADLINES = {key.name: key for key in KEYS if key.is_headline}
# Each pair is a number and one that it cannot be below. If it is, the package has a bug.
NEVER_BELOW = (
    ("lipschitz/log10_upper", "lipschitz/log10_measured"),
    ("lipschitz/log10_upper_on_box", "lipschitz/log10_measured"),
    ("lipschitz_l2/log10_upper", "lipschitz_l2/log10_measured"),
    ("path_norm/log10_l1", "lipschitz/log10_measured"),
    ("output_change/log10_upper", "output_change/log10_measured"),
    ("pruning/log10_output_change_upper", "pruning/log10_output_change_measured"),
    ("error_bound/upper", "error_bound/measured"),
    ("error_bound/robust_upper", "error_bound/measured"),
    ("pac_bayes/error_upper", "pac_bayes/error_measured"),
    ("certified/clean_accuracy", "certified/accuracy"),
    ("certified/attacked_accuracy", "certified/accuracy"),
    ("lipschitz_local/log10_upper", "lipschitz_local/log10_measured"),
)
_DETAILS = {key.name.partition("/")[0]: key for key in KEYS if not key.is_headline}
_LOADER = re.compile(r"loader(\d+)_")
_ON_HELD_OUT = (
    "class_gap",
    "class_error",
    "loss_gap",
    "group_gap",
    "subtask_gap",
    "certified",
    "robust",
    "error_bound",
)
MAX_LOGGED_LAYERS = 256
# Of many classes, the history holds this many in full, and this many confused pairs.
SHOWN_CLASSES, SHOWN_PAIRS = 30, 8
PAIR_JOIN = " → "


def for_loader(key: str, loader: int) -> str:
    """The key under which a value of the held-out loader with this index is logged."""
    return f"loader{loader}_{key}" if loader else key


def loader_of(key: str) -> int:
    return int(found[1]) if (found := _LOADER.match(key)) else 0


def without_loader(key: str) -> str:
    return key[found.end() :] if (found := _LOADER.match(key)) else key


def in_stage(key: str, stage: str) -> str:
    """The key as it is logged. The gap to the test split must not continue the curve of the gap to validation."""
    return f"test_{key}" if stage == "test" and without_loader(key).startswith(_ON_HELD_OUT) else key


def is_headline(key: str) -> bool:
    return without_loader(key) in HEADLINES


def is_upper_bound(key: str) -> bool:
    """Whether rounding the value down could make it false."""
    name = key if is_headline(key) else key.partition("/")[0]
    return key in ("path_norm/log10_l1", "error_bound/upper") or "_upper" in name


def is_lower_bound(key: str) -> bool:
    """Whether rounding the value up could make it false. A bound holds on any smaller box."""
    is_listed = key in ("certified/accuracy", "robust/train_risk_lower")
    return is_listed or key.startswith("certified_accuracy/") or (key in HEADLINES and "/box" in key)


def as_float32(key: str, value: float) -> float:
    """The value as loggers store it, rounded so that a bound stays one."""
    largest = float(np.finfo(np.float32).max)
    rounded = np.float32(min(max(value, -largest), largest))
    if (float(rounded) < value and is_upper_bound(key)) or (float(rounded) > value and is_lower_bound(key)):
        rounded = np.nextafter(rounded, np.float32(math.copysign(math.inf, value - float(rounded))))
    return float(rounded)


def entry_of(key: str) -> Key | None:
    """
    >>> entry_of("loader1_class_gap_error/cat").name
    'class_gap_error/<class>'
    """
    key = without_loader(key)
    return HEADLINES.get(key) or _DETAILS.get(key.partition("/")[0])


def distinct_tags(names: Sequence[object]) -> list[str]:
    """The names as they are, except that control characters become spaces and repeats get their index.

    >>> distinct_tags(["crane", "a/b $x$", "crane"])
    ['crane (0)', 'a/b $x$', 'crane (2)']
    """
    tags = ["".join(c if c.isprintable() else " " for c in str(name)).strip() or str(i) for i, name in enumerate(names)]
    while len(counts := Counter(tags)) < len(tags):
        tags = [f"{tag} ({index})" if counts[tag] > 1 else tag for index, tag in enumerate(tags)]
    return tags
