"""The Custom Scalars layout: each bound beside its measured value, and each gap inside its interval."""

import re
from collections import defaultdict
from collections.abc import Iterable

Layout = dict[str, dict[str, list[object]]]

# TensorBoard draws a run's lines in one colour and without a legend, so a title says which lies where.
_TOGETHER = {
    "Lipschitz bound over measured slope (log10)": (
        "lipschitz/log10_upper",
        "lipschitz/log10_upper_on_box",
        "lipschitz/log10_measured",
    ),
    "Path-norm over measured slope (log10)": ("path_norm/log10_l1", "lipschitz/log10_measured"),
    "Output change: bound over measured (log10)": ("output_change/log10_upper", "output_change/log10_measured"),
    "Pruning: bound over measured (log10)": (
        "pruning/log10_output_change_upper",
        "pruning/log10_output_change_measured",
    ),
    "Clean accuracy over certified accuracy": ("certified/accuracy", "certified/clean_accuracy"),
    "PAC-Bayes bound over measured error": ("pac_bayes/error_upper", "pac_bayes/error_measured"),
    "PAC-Bayes bound, and the prior's own": ("pac_bayes/error_upper", "pac_bayes/prior_error_upper"),
}
_GAPS = {
    "Worst class's gap over the overall gap": ("class_gap/worst", "class_gap/overall"),
    "Gap with and without attack": ("robust/gap", "robust/natural_gap"),
}
_IN_INTERVALS = {
    "class_gap_error": "Error gap by class, with its 95% interval",
    "group_gap_error": "Error gap by group, with its 95% interval",
    "robust_gap": "Error gap under attack by class, with its 95% interval",
}


def layout(logged: Iterable[tuple[str, str]]) -> Layout:
    """From the pairs (prefix, key) of all tags that were logged. A tag is its prefix followed by its key."""
    by_prefix: dict[str, dict[str, None]] = defaultdict(dict)
    for prefix, key in logged:
        by_prefix[prefix][key] = None
    categories: Layout = defaultdict(dict)
    for prefix, keys in by_prefix.items():
        marker = f" [{prefix}]" if prefix else ""
        for category, charts in (("Bounds and measured values", _TOGETHER), ("Generalization gaps", _GAPS)):
            for title, members in charts.items():
                if not keys.keys().isdisjoint(members[:-1]):
                    patterns = [f"^{re.escape(prefix + key)}$" for key in members if key in keys]
                    categories[category][title + marker] = ["Multiline", patterns]
        if "subtask_gap/error_low" in keys:
            tags = [f"{prefix}subtask_gap/error{end}" for end in ("", "_low", "_high")]
            categories["Generalization gaps"][f"Sub-task, with its 95% interval{marker}"] = ["Margin", tags]
        for key in keys:
            group, _, name = key.partition("/")
            if group in _IN_INTERVALS:
                tags = [f"{prefix}{group}{end}/{name}" for end in ("", "_low", "_high")]
                chart = (
                    ["Margin", tags] if f"{group}_low/{name}" in keys else ["Multiline", [f"^{re.escape(tags[0])}$"]]
                )
                categories[_IN_INTERVALS[group] + marker][name] = list(chart)
    return dict(categories)
