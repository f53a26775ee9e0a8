"""The bounds and curves of gathered runs."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_bounds import (
    class_cmi_bounds,
    group_cmi_bounds,
)
from lightning_bounds.dashboard.keys import KEYS
from tests.helpers.supersample import INPUTS


def test_the_bounds_are_those_of_the_plain_functions(finished):
    results, groups = finished[1], (INPUTS[:, 0] > 0).long()

    def check(summary, function, position=-1):
        each = [function(part, part.predictions[position], part.labels, part.masks) for part in results.supersamples]
        values = torch.stack([bounds.delta_cmi_bound for bounds in each])
        torch.testing.assert_close(summary.mean.delta_cmi_bound, values.mean(0))
        torch.testing.assert_close(summary.spread.delta_cmi_bound, values.std(0))

    check(results.class_bounds(epoch=1), lambda _, *runs: class_cmi_bounds(*runs), 0)
    check(results.class_bounds(metric="specificity"), lambda _, *runs: class_cmi_bounds(*runs, metric="specificity"))
    check(results.group_bounds(groups), lambda part, *runs: group_cmi_bounds(*runs, groups[part.indices]))
    check(results.subtask_bounds([1, 0, 2]), lambda _, *runs: class_cmi_bounds(*runs).subtask([1, 0, 2]))
    named = results.subtask_bounds({"a/b": 1, 2: 2})
    check(named, lambda _, *runs: class_cmi_bounds(*runs).subtask([1, 0, 2]))
    check(results.overall_bounds(epoch=1), lambda _, *runs: class_cmi_bounds(*runs).overall(), 0)
    known = {"class_probabilities": [0.2, 0.3, 0.5]}
    check(results.class_bounds(**known), lambda _, *runs: class_cmi_bounds(*runs, **known))
    check(results.subtask_bounds([1, 0, 2], **known), lambda _, *r: class_cmi_bounds(*r, **known).subtask([1, 0, 2]))
    shares = {"group_probabilities": [0.4, 0.5, 0.1]}
    check(results.group_bounds(groups, **shares), lambda part, *r: group_cmi_bounds(*r, groups[part.indices], **shares))
    assert results.class_names == ("a/b", "$c$ (d)", "e")
    with pytest.raises(ValueError, match=r"names \[3\]"):
        results.subtask_bounds({0: 1, 3: 1})
    with pytest.raises(ValueError, match=r"epochs \[1, 2\]"):
        results.class_bounds(epoch=0)
    with pytest.raises(ValueError, match=r"`groups` must have the shape \(60\)"):
        results.group_bounds(groups[:44])


def test_tensorboard_has_each_curve_once(finished, copied):
    results = finished[1]
    results.write_tensorboard(copied / "tensorboard")
    [file] = (copied / "tensorboard").iterdir()
    events = EventAccumulator(str(file)).Reload()
    tags = events.Tags()["scalars"]
    curves = sum(key.name.startswith("supersample_") and key.name.endswith("<class>") for key in KEYS)
    assert sum(tag.startswith("supersample_") for tag in tags) == (3 + 1) * curves
    assert len(tags) == (3 + 1) * curves + 7  # A chart needs its own copy of a tag with brackets.
    for group, pick in {
        "gap": lambda summary: summary.mean.gap,
        "e_cmi_spread": lambda summary: summary.spread.e_cmi_bound,
        "f_cmi_permuted": lambda summary: summary.mean.permuted.f_cmi_bound,
        "delta_cmi_p_value": lambda summary: summary.mean.error_bars().p_value.delta_cmi_bound,
        "gap_low": lambda summary: summary.mean.error_bars().low.gap,
    }.items():
        curve = {event.step: event.value for event in events.Scalars(f"supersample_{group}/$c$ (d)")}
        assert curve == pytest.approx({epoch: float(pick(results.class_bounds(epoch=epoch))[1]) for epoch in (1, 2)})
        overall = events.Scalars(f"supersample_overall/{group}")[-1].value
        assert overall == pytest.approx(float(pick(results.overall_bounds())))
