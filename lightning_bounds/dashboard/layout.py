"""The Custom Scalars layout: each bound beside its measured value, and each gap inside its interval."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from lightning_bounds.dashboard.keys import HEADLINES

Layout = dict[str, dict[str, list[object]]]

# TensorBoard draws a run's lines in one colour and without a legend, so a title says which lies where.
_TOGETHER = {
    "Lipschitz bound above measured slope (log10)": (
        "lipschitz/log10_upper",
        "lipschitz/log10_upper_on_box",
        "lipschitz/log10_measured",
    ),
    "l2 Lipschitz bound above measured l2 slope (log10)": ("lipschitz_l2/log10_upper", "lipschitz_l2/log10_measured"),
    "Path-norm above measured slope (log10)": ("path_norm/log10_l1", "lipschitz/log10_measured"),
    "Output change: bound above measured (log10)": ("output_change/log10_upper", "output_change/log10_measured"),
    "Pruning: bound above measured (log10)": (
        "pruning/log10_output_change_upper",
        "pruning/log10_output_change_measured",
    ),
    "Local Lipschitz bound above measured slope (log10)": (
        "lipschitz_local/log10_upper",
        "lipschitz_local/log10_measured",
    ),
    "Clean accuracy above attacked above certified": (
        "certified/accuracy",
        "certified/attacked_accuracy",
        "certified/clean_accuracy",
    ),
    "Error bound under attack above error bound above measured error": (
        "error_bound/robust_upper",
        "error_bound/upper",
        "error_bound/measured",
    ),
    "PAC-Bayes bound above measured error": ("pac_bayes/error_upper", "pac_bayes/error_measured"),
    "PAC-Bayes bound, and the prior's own": ("pac_bayes/error_upper", "pac_bayes/prior_error_upper"),
}
_GAPS = {
    "Worst class's gap above the overall gap": ("class_gap/worst", "class_gap/overall"),
    "Training and validation loss": ("loss_gap/validation", "loss_gap/train"),
    "Gap with and without attack": ("robust/gap", "robust/natural_gap"),
    "Validation error under attack above its parts: natural and turned": (
        "robust/turned_validation_risk",
        "robust/natural_validation_risk",
        "robust/validation_risk",
    ),
}
_CORRELATION = {
    "Alignment, and its spread around 0 by chance": ("cross_layer/alignment", "cross_layer/alignment_spread"),
    "Pearson correlation, and its spread around 0 by chance": ("cross_layer/pearson", "cross_layer/pearson_spread"),
    "KL of adjacent layers, and by chance": ("cross_layer/kl", "cross_layer/kl_chance"),
    "Cosine within layers, and by chance": ("within_layer/correlation", "within_layer/correlation_chance"),
    "KL within layers, and by chance": ("within_layer/kl", "within_layer/kl_chance"),
    "Margin bound with correlation above the one without": (
        "pac_bayes/margin_bound_correlated",
        "pac_bayes/margin_bound",
    ),
}
_CATEGORIES: dict[str, Mapping[str, tuple[str, ...]]] = {
    "Bounds and measured values": _TOGETHER,
    "Generalization gaps": _GAPS,
    "Correlation": _CORRELATION,
}
_IN_INTERVALS = {
    "class_gap_error": "Error gap by class, with its 95% interval",
    "group_gap_error": "Error gap by group, with its 95% interval",
    "robust_gap": "Error gap under attack by class, with its 95% interval",
}


def charted_tag(tag: str) -> str:
    """A chart takes what follows a line's first parenthesis for the name of its run, and then draws nothing.

    So the layout shows a copy of such a tag, with a full-width parenthesis.
    """
    return "custom_scalars_copy/" + tag.replace("(", "\N{FULLWIDTH LEFT PARENTHESIS}") if "(" in tag else tag


def is_charted(key: str) -> bool:
    group = key.partition("/")[0].removesuffix("_low").removesuffix("_high")
    return key in HEADLINES or group in _IN_INTERVALS


def lines(tags: Iterable[str]) -> list[object]:
    return ["Multiline", [f"^{re.escape(charted_tag(tag))}$" for tag in tags]]


def band(start: str, finish: str = "") -> list[object]:
    return ["Margin", [charted_tag(start + end + finish) for end in ("", "_low", "_high")]]


def layout(logged: Iterable[tuple[str, str]]) -> Layout:
    """From the pairs (prefix, key) of all tags that were logged. A tag is its prefix followed by its key."""
    by_prefix: dict[str, dict[str, None]] = defaultdict(dict)
    for prefix, key in logged:
        by_prefix[prefix][key] = None
    categories: Layout = defaultdict(dict)
    for prefix, keys in by_prefix.items():
        marker = f" [{prefix}]" if prefix else ""
        for category, charts in _CATEGORIES.items():
            for title, members in charts.items():
                if not keys.keys().isdisjoint(members[:-1]):
                    categories[category][title + marker] = lines(prefix + key for key in members if key in keys)
        if "subtask_gap/error_low" in keys:
            title = f"Sub-task, with its 95% interval{marker}"
            categories["Generalization gaps"][title] = band(f"{prefix}subtask_gap/error")
        if "loss_gap/overall_low" in keys:
            title = f"Loss gap, with its 95% interval{marker}"
            categories["Generalization gaps"][title] = band(f"{prefix}loss_gap/overall")
        for key in keys:
            group, _, name = key.partition("/")
            if group in _IN_INTERVALS:
                chart = band(prefix + group, f"/{name}") if f"{group}_low/{name}" in keys else lines([prefix + key])
                categories[_IN_INTERVALS[group] + marker][name] = chart
    return dict(categories)
