"""`lightning-bounds audit` on configurations as LightningCLI saves them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

import lightning_bounds as lb
import lightning_bounds_command
from lightning_bounds.experiments.command import audit as command
from tests.helpers.audits import Net, Split
from tests.helpers.harness import assert_has

CONFIG, CHECKPOINTS = "lightning_logs/version_0/config.yaml", "lightning_logs/version_0/checkpoints"
MODEL, DATA = "tests.helpers.audits.Net", "tests.helpers.audits.Split"
PLAIN = f"model: {{class_path: {MODEL}, init_args: {{classes: 3}}}}\ndata: {DATA}\n"


@pytest.fixture
def main(monkeypatch, capsys):
    """Gives the exit status, what was printed, and the audit's result."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setattr(os, "environ", os.environ.copy())  # For `seed_everything`.
    results = [None]
    monkeypatch.setattr(
        command, "audit", lambda *args, **kwargs: results.append(lb.audit(*args, **kwargs)) or results[-1]
    )

    def main(*arguments):
        capsys.readouterr()
        status = lightning_bounds_command.main([*arguments, "--no-progress"])
        return status, "".join(capsys.readouterr()), results[-1]

    return main


class LinkingCLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        inner = "init_args." * self.subclass_mode_model
        parser.link_arguments(f"data.{inner}classes", f"model.{inner}classes")


@pytest.mark.parametrize("is_subclass_mode", [True, False])
def test_a_saved_configuration_gives_the_live_runs_numbers(is_subclass_mode, main):
    """The split is random, the number of classes is a link, and the monitor has arguments of its own."""
    options = {"class_names": list("abcd"), "probe_size": 40, "summary": False}
    trainer = {"max_epochs": 1, "devices": 1, "precision": "64-true", "enable_progress_bar": False}
    trainer["callbacks"] = [{"class_path": "lightning_bounds.BoundsMonitor", "init_args": options}]
    model, data = {"width": 5, "activation": "torch.nn.Tanh"}, {"classes": 4, "seed": None}
    if is_subclass_mode:
        model, data = {"class_path": MODEL, "init_args": model}, {"class_path": DATA, "init_args": data}
    arguments = {"fit": {"trainer": trainer, "model": model, "data": data}}
    cli = LinkingCLI(*[Net, Split] * (not is_subclass_mode), args=arguments)
    if not is_subclass_mode:
        status, printed, _ = main("audit", CONFIG)
        assert (status, f"{CONFIG} does not name the class of `model:`" in printed) == (1, True)
    classes = ["--model", MODEL, "--data", DATA] * (not is_subclass_mode)
    status, printed, result = main(
        "AUDIT", CONFIG, CHECKPOINTS, *classes, "--accelerator", "CPU", "-o", "out/page.html"
    )
    live = next(own for own in cli.trainer.callbacks if isinstance(own, lb.BoundsMonitor)).history[0]
    assert status == 0
    assert_has(result.history[0], {key: value for key, value in live.items() if key != "stage"}, 1e-9)
    assert printed.count("Report: ") == printed.count("true error at most") == 1
    assert "epoch=0-step=3.ckpt" in Path("out/page.html").read_text("utf-8")


def test_flags_reach_the_audit_and_a_class_of_the_training_script_is_found(main):
    Path("data.yaml").write_text("class_path: __main__.Split\n")
    Path("config.yaml").write_text("fit:\n  model: {class_path: __main__.Net}\n  data: data.yaml\n")
    status, printed, _ = main("audit", "config.yaml")
    assert (status, "`--model train.Net`" in printed) == (1, True)
    flags = "--model", MODEL, "--set", "model.classes=3", "--delta=0.1", "--certified-radius=1/100"
    status, _, result = main("audit", "config.yaml", *flags)
    assert status == 0
    assert_has(result.history[0], {"test_error_bound_basis/delta": 0.1, "test_error_bound_basis/radius": 0.01})


def test_a_missing_checkpoint_is_named_and_sets_the_status_while_the_page_is_written(main):
    Path("config.yaml").write_text(PLAIN, encoding="utf-16")
    torch.save(Net(3).state_dict(), "good.pt")
    status, printed, _ = main("audit", "config.yaml", "gone.ckpt")
    assert (status, "gone.ckpt. There is no such file" in printed, Path("audit.html").exists()) == (1, True, False)
    status, printed, _ = main("audit", "config.yaml", "gone.ckpt", "good.pt")
    assert (status, "gone.ckpt. There is no such file" in printed, Path("audit.html").exists()) == (1, True, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "no LightningCLI configuration"),
        (b"lr: 0.1", "no LightningCLI configuration"),
        (b"model: [", "damaged"),
        (b"PK\x03\x04\x00\x80\xff", "damaged"),
        (b"model: !!python/object/apply:os.mkdir [ran]", "damaged"),
        (b"model: [1]", "arguments by name"),
        (b"model: absent.Model", "No module named 'absent'"),
        (b"model: torch.nn.ReLU", "cannot be built"),
        (b"model: unguarded.Model", "starts a program"),
        (PLAIN.replace("classes: 3", "classes: many").encode(), "many"),
        (PLAIN.encode() + yaml.dump({"trainer": {"precision": "8"}}).encode(), "precision"),
    ],
)
def test_a_missing_or_damaged_configuration_is_named(content, message, main):
    Path("unguarded.py").write_text("raise SystemExit(2)")
    if content is not None:
        Path("run.yaml").write_bytes(content)
    status, printed, _ = main("audit", "run.yaml")
    assert status == 1
    assert all(text in printed for text in ("lightning-bounds audit: error:", "run.yaml", message)), printed


@pytest.mark.parametrize("arguments", [["--help"], ["audit", "--help"], ["Report", "-h"]])
def test_help_comes_without_importing_torch(arguments):
    script = [sys.executable, "-X", "importtime", lightning_bounds_command.__file__, *arguments]
    done = subprocess.run(script, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("usage: lightning-bounds")
    assert "argparse" in done.stderr
    assert "torch" not in done.stderr
