"""Names in keys: each logger takes them, keeps them apart, and gets the same ones after a resume."""

import csv
import io
import locale
import random
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from lightning_bounds import ClassGapMonitor, figures
from lightning_bounds.reporting.names import NameRules, respelled, spelled_tags
from tests.helpers.harness import Classifier, MemoryLogger, blobs, fit, loaders, mlp
from tests.helpers.trackers import mlflow_artifacts, mlflow_curves, mlflow_logger, offline, wandb_logger, wandb_rows

pytestmark = [
    pytest.mark.filterwarnings("error:MLFlow only allows"),
    pytest.mark.filterwarnings("ignore:Checkpoint directory"),
]
GROUP = "class_error_validation/"
PLAIN = ["C", "T-shirt/top", "St. Bernard", "a", "cat", "y" * 200]
AWKWARD = ["C++", "C#", "猫", "狗", "a/b", "Cat", "..", "/", "b//c", "*", "x" * 300, "x" * 301, "goldfish, Carassius"]
NAMES = [*AWKWARD, *PLAIN]
DROPPED = r"[^a-zA-Z0-9_/. -]"
STRICTEST = NameRules("strictest", DROPPED, is_path=True, is_file=True, is_on_windows=True, ignores_case=True)


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(figures, "__all__", [])


def fit_named(logger):
    """One measurement of all the `NAMES`."""
    data = loaders(*(blobs(400, seed, len(NAMES)) for seed in (1, 2)))
    monitor = ClassGapMonitor(class_names=NAMES, summary=False)
    fit(Classifier(mlp(len(NAMES))), monitor, data=data, logger=logger, max_epochs=1)
    return monitor


def assert_same_values(stored, plain):
    """`stored` has the values of one measurement by key, and `plain` is a logger that took our own keys."""
    expected = {key: value for _, row in plain.rows for key, value in row.items() if "/" in key}
    assert sorted(value for key, value in stored.items() if "/" in key) == sorted(expected.values())
    for name in PLAIN:
        assert stored[GROUP + name] == expected[GROUP + name]
    return expected


@pytest.mark.parametrize("store", ["files", pytest.param("sqlite", marks=pytest.mark.slow)])
def test_mlflow_gets_one_curve_for_each_key(store, tmp_path):
    logger, plain = mlflow_logger(tmp_path, store, prefix="run"), MemoryLogger()
    fit_named([logger, plain])
    curves = {key.removeprefix("run-"): curve for key, curve in mlflow_curves(logger).items() if "/" in key}
    assert {len(curve) for curve in curves.values()} == {1}
    stored = {key: curve[0][1] for key, curve in curves.items()}
    expected = assert_same_values(stored, plain)
    spellings = {"C++": "C_plus_plus-f1deb75f", "C#": "C_sharp-04022884", "猫": "u732b-a810bf84"}
    spellings["goldfish, Carassius"] = "goldfish Carassius"
    spellings["a/b"] = "a/b" if store == "sqlite" else "a_b-c14cddc0"
    if store == "sqlite" or not (tmp_path / "MLRUNS").exists():
        spellings["Cat"] = "Cat"
    notes = mlflow_artifacts(logger)["lightning_bounds/fit/notes/ClassGapMonitor.md"].decode()
    for name, spelling in spellings.items():
        assert stored[GROUP + spelling] == expected[GROUP + name]
        assert (f'"{name}" is "{spelling}" in keys.' in notes) == (name != spelling)


def test_wandb_gets_every_name_as_it_is_unless_only_case_tells_it_apart(tmp_path):
    with wandb_logger(tmp_path) as logger:
        fit_named([logger, plain := MemoryLogger()])
    (stored,) = (row for row in wandb_rows(logger) if "class_gap/worst" in row)
    assert stored.pop("trainer/global_step") == plain.series("class_gap/worst")[0][0]
    assert len({key.lower() for key in stored}) == len(stored)
    # "Cat" comes first, and so keeps its key.
    stored = {key.replace(f"/{respelled('cat')}", "/cat"): value for key, value in stored.items()}
    assert assert_same_values(stored, plain).items() <= stored.items()


def test_tensorboard_and_a_csv_file_get_every_name_as_it_is(tmp_path):
    fit_named([board := TensorBoardLogger(tmp_path), table := CSVLogger(tmp_path)])
    expected = {GROUP + name for name in NAMES}
    assert expected <= set(EventAccumulator(board.log_dir).Reload().Tags()["scalars"])
    with Path(table.log_dir, "metrics.csv").open() as file:
        assert expected <= set(next(csv.reader(file)))


def test_a_csv_file_gets_only_names_that_its_encoding_has(tmp_path, monkeypatch):
    monkeypatch.setattr(locale, "getpreferredencoding", lambda _=True: "cp1252")
    fit(Classifier(), ClassGapMonitor(class_names=["猫", "狗", "C#"]), logger=(logger := CSVLogger(tmp_path)))
    header = next(csv.reader(io.StringIO(Path(logger.log_dir, "metrics.csv").read_text("cp1252"))))
    assert {key for key in header if key.startswith(GROUP)} == {GROUP + n for n in ("C#", *map(respelled, "猫狗"))}


def spelled(names, rules, spellings, unlogged=()):
    keys = [GROUP + name for name in names]
    tags = spelled_tags({key: key for key in keys}, [GROUP + name for name in unlogged], rules, spellings)
    return [tags[key].removeprefix(GROUP) for key in keys]


def test_random_names_pass_mlflows_own_checks_and_never_meet(monkeypatch):
    validation = offline("mlflow.utils.validation")
    monkeypatch.setattr(validation, "is_windows", lambda: True)
    generator = random.Random(0)
    for _ in range(200):
        names = list({"".join(generator.choices("aA/. +é猫", k=generator.randint(1, 4))): 0 for _ in range(20)})
        spellings = {}
        early = spelled(names[:10], STRICTEST, spellings)
        found = spelled(names[::-1], STRICTEST, spellings)[::-1]
        assert found[:10] == early
        for name in found:
            validation._validate_metric_name(GROUP + name)
            assert not re.search(DROPPED, name)
            assert not any(part.endswith((" ", ".")) for part in name.split("/"))
        paths = [Path(name.lower()) for name in found]
        assert len(set(paths)) == len(names)
        assert set(paths).isdisjoint(parent for path in paths for parent in path.parents)


@pytest.mark.parametrize(
    ("names", "unlogged", "kept"),
    [
        (["C++", "C#", "C"], [], [None, None, "C"]),
        (["C++", "C#"], [], [None, None]),
        (["C++"], ["C"], [None]),
        (["crane (0)", "crane (2)", "a/b", "-"], [], ["crane 0", "crane 2", "a/b", "-"]),
        (["猫 狗", "aux", "Inc."], [], [None, None, None]),
        (["猫", respelled("猫").lower()], [], [respelled(respelled("猫")), respelled("猫")]),
    ],
)
def test_a_name_stays_as_lightning_leaves_it_if_that_is_valid_and_distinct(names, unlogged, kept):
    expected = [own or respelled(name) for name, own in zip(names, kept, strict=True)]
    assert spelled(names, STRICTEST, {}, unlogged) == expected


def test_a_group_keeps_its_key_when_a_rival_appears_after_a_resume(tmp_path):
    def run(groups, logger, **options):
        data = [
            DataLoader([(*pair, groups[i % len(groups)]) for i, pair in enumerate(blobs(60, s))], 30) for s in (1, 2)
        ]
        monitor = ClassGapMonitor(group_by=2, summary=False)
        fit(Classifier(), monitor, ModelCheckpoint(tmp_path, "{epoch}"), data=data, logger=logger, **options)
        return [record["group_gap_error/C++"] for record in monitor.history]

    run(["C++", "Go"], logger := mlflow_logger(tmp_path), max_epochs=1)
    torch.load(tmp_path / "epoch=0.ckpt", weights_only=True)
    logger = mlflow_logger(tmp_path, run_id=logger.run_id)
    gaps = run(["C", "C++", "Go"], logger, ckpt_path=tmp_path / "epoch=0.ckpt")
    curves = mlflow_curves(logger)
    assert [value for _, value in curves["group_gap_error/C"]] == pytest.approx(gaps)
    assert len(curves[f"group_gap_error/{respelled('C')}"]) == 1
