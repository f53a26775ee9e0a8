import io
from itertools import pairwise

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from lightning_bounds import CannotMeasureError, figures
from lightning_bounds.dashboard.drawing import without_common_module


def history(classes, layers, epochs):
    """Class 1 is memorised, and the middle layer raises the bound most."""
    generator, records = np.random.default_rng(0), []
    names = [r"$\broken{ " + "long name " * 9, *(f"class {index}" for index in range(1, classes))]
    for epoch in range(epochs):
        record = {"stage": "fit", "epoch": epoch, "step": 9 * epoch, "class_gap/overall": 0.02, "class_gap/outliers": 1}
        record |= {"lipschitz/log10_upper": 400.0, "lipschitz/log10_measured": 2.0, "class_gap_outlier/class 1": 1}
        for name in names:
            gap = 0.4 if name == "class 1" else generator.normal(0.02, 0.03)
            record |= {f"class_gap_error{end}/{name}": gap + d for end, d in (("", 0), ("_low", -0.1), ("_high", 0.05))}
            for split, error in (("train", 0.1), ("validation", 0.1 + gap)):
                record |= {f"class_error_{split}/{name}": error, f"class_examples_{split}/{name}": 1200 * error}
                record |= {f"class_confusion_{split}/{name} → class 1": error / 2} if name in names[:8] else {}
            for kind, accuracy in (("", 0.5 - gap), ("attacked_", 0.7), ("clean_", 0.9)):
                record[f"certified_{kind}accuracy/{name}"] = accuracy
        for layer in range(layers):
            record[f"lipschitz_log10_growth/block{layer}"] = 3.0 if layer == layers // 2 else generator.random()
            record[f"lipschitz_l2_log10_growth/block{layer}"] = layer % 3 - 0.5
            record[f"cross_layer_alignment/block{layer}-block{layer + 1}"] = generator.random()
            for group in ("alignment_spread", "pearson", "pearson_spread", "kl", "kl_chance"):
                record[f"cross_layer_{group}/block{layer}-block{layer + 1}"] = 0.01 * (1 + layer % 7)
            for group in ("correlation", "correlation_chance", "kl", "kl_chance"):
                record[f"within_layer_{group}/block{layer}"] = 0.1 * (1 + layer % 7)
            for group in ("log10_variance", "correlation", "log10_gradient", "correlation_predicted"):
                record[f"signal_{group}/block{layer}"] = generator.random()
        records.append(record)
    return records


def labels(axes):
    return [label.get_text() for label in axes.get_yticklabels()]


@pytest.mark.parametrize("name", figures.__all__)
@pytest.mark.parametrize("sizes", [(2, 3, 1), (1000, 150, 12)])
def test_labels_neither_overlap_nor_leave_the_figure(name, sizes):
    figure = getattr(figures, name)(history(*sizes))
    FigureCanvasAgg(figure).draw()
    low, high = sorted(figure.axes[0].get_ylim())
    boxes = [t.get_window_extent() for t in figure.axes[0].get_yticklabels() if low <= t.get_position()[1] <= high]
    assert len(boxes) >= 2
    assert not any(a.overlaps(b) for a, b in pairwise(boxes))
    assert min(box.x0 for box in boxes) >= 0
    assert figure.axes[0].get_window_extent().width > 0.15 * figure.bbox.width
    # TensorBoard shows a figure 350 pixels wide at first, and shrinks a tall one further.
    texts = [text for text in figure.findobj(Text) if text.get_text() and text.get_visible()]
    assert min(text.get_fontsize() for text in texts) / 72 / figure.get_figwidth() * 350 >= 9.9
    assert figure.get_figheight() <= 0.63 * figure.get_figwidth()
    for part in (*figure.texts, *figure.legends):
        assert 0 <= part.get_window_extent().x0 < part.get_window_extent().x1 <= figure.bbox.width


def test_the_figures_show_the_historys_numbers():
    records = history(1000, 150, 4)
    top, every = figures.class_gap_by_epoch(records).axes[:2]
    assert every.images[0].get_array().shape == (1000, 4)
    for name, row in zip(labels(top), top.images[0].get_array(), strict=True):
        assert "…" in name or row.tolist() == [100 * record[f"class_gap_error/{name}"] for record in records]
    certified = figures.certified_by_class(records).axes[0]
    assert labels(certified)[0] == "class 1"
    assert [bars[0].get_width() for bars in certified.containers] == pytest.approx([90, 70, 10])
    bars = figures.class_gap_bars(records).axes[0]
    assert (labels(bars)[0], bars.patches[0].get_width(), bars.patches[0].get_hatch()) == ("class 1", 40, "//")
    assert bars.collections[0].get_segments()[0][:, 0] == pytest.approx([30, 45])
    growth = figures.lipschitz_growth(records).axes[0]
    assert ("block75" in labels(growth), growth.patches[75].get_width()) == (True, 3.0)
    predicted = figures.signal_by_layer(records).axes[1].lines[-1]
    assert predicted.get_ydata()[7] == records[0]["signal_correlation_predicted/block7"]
    pairs = figures.alignment_by_epoch(records).axes[0].images[0].get_array()
    assert pairs[7, 2] == records[2]["cross_layer_alignment/block7-block8"]


def test_errors_come_with_their_counts_and_pairs_with_both_splits():
    errors = figures.class_errors(records := history(1000, 1, 1)).axes[0]
    assert (labels(errors)[0], labels(errors.child_axes[0])[0]) == ("class 1", "120 | 600")
    assert [bars[0].get_width() for bars in errors.containers] == pytest.approx([10, 50])
    pairs = figures.confused_pairs(records).axes[0]
    assert labels(pairs)[0] == "class 1 → class 1"
    assert [bars[0].get_width() for bars in pairs.containers] == pytest.approx([5, 25])


def test_the_dashed_line_marks_the_typical_class():
    record = {"epoch": 0, "class_gap/overall": 0.3}
    record |= {f"class_gap_error/{label}": gap for label, gap in enumerate([0.9, 0.02, 0.01])}
    (dashed,) = (line for line in figures.class_gap_bars([record]).axes[0].lines if line.get_linestyle() == "--")
    assert dashed.get_xdata()[0] == pytest.approx(2)


def test_a_test_run_and_missing_values_do_not_mix_into_the_epochs():
    records = history(3, 3, 3)
    del records[0]["class_gap_error/class 2"]
    figure = figures.class_gap_by_epoch([*records, {**records[1], "stage": "test"}])
    assert figure.axes[0].images[0].get_array().count() == 8
    figure.savefig(io.BytesIO())


def test_a_history_without_the_values_is_refused_by_name():
    with pytest.raises(CannotMeasureError, match="PathNormMonitor"):
        figures.lipschitz_growth([])


def test_only_whole_module_names_are_dropped():
    assert without_common_module(["net.layer1.conv-net.layer10.subnet.conv"]) == ["layer1.conv-layer10.subnet.conv"]
