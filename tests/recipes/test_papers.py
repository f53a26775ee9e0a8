"""docs/papers.md names only what exists, and its commands run."""

import inspect
import pickle
import re
import shlex
from functools import reduce
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

import lightning_bounds
from class_bounds import class_bounds
from class_noise import class_noise
from common import data, models, options
from lightning_bounds.dashboard.keys import KEYS
from prune import compare

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/papers.md").read_text("utf-8")
COMMANDS = [shlex.split(line)[1:] for line in PAGE.replace("\\\n", "").splitlines() if line.startswith("python ")]
# Each recipe, the table that it writes, and flags that make it small.
RECIPES = {
    "recipes/class_bounds.py": (class_bounds, "class_bounds", "--sizes [5] --runs 2 --supersamples 1 --epochs 1"),
    "recipes/class_noise.py": (class_noise, "runs", "--size 5 --seeds 2 --stds [0.1] --epochs 1"),
    "recipes/prune.py": (compare, "pruning", "--amounts [0.5] --workers 0 --data_dir images"),
}


def exists(name):
    """Whether it is a file, a key, or a public name with any keyword arguments and a member of its result."""
    if "/" in name:
        return (ROOT / name).is_file() or name in {key.name for key in KEYS}
    path, arguments, member = re.fullmatch(r"([^(]*)(?:\((.*?)\)(?:\.(\w+).*)?)?", name).groups()
    value = reduce(lambda owner, part: getattr(owner, part, None), path.split("."), lightning_bounds)
    if not callable(value):
        return False
    signature = inspect.signature(value, eval_str=member is not None)
    members = {*dir(signature.return_annotation), *getattr(signature.return_annotation, "__dataclass_fields__", ())}
    return set(re.findall(r"(\w+)=", arguments or "")) <= signature.parameters.keys() and member in {None, *members}


def test_every_name_exists():
    names = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", PAGE, flags=re.S))
    assert "log10_path_norm" in names
    assert [name for name in names if not name.startswith("--") and not exists(name)] == []


def test_a_wrong_name_is_noticed():
    wrong = "paths", "recipes/none.py", "pruning/none", "init.none_", "class_gaps(...).none", "certify(..., none=1)"
    assert not any(map(exists, wrong))


@pytest.mark.parametrize(("flag", "choices"), [("--dataset", data.DatasetName), ("--model", models.ModelName)])
def test_the_choices_are_listed(flag, choices):
    (row,) = re.findall(rf"^\| `{flag}` \|(.*)", PAGE, re.M)
    assert set(get_args(choices)) <= set(re.findall(r"[\w-]+", row))


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: f"{command[0]} {command[2]}")
def test_a_command_has_valid_flags(command):
    with pytest.raises(SystemExit) as ended:
        options.main(RECIPES[command[0]][0], [*command[1:], "--print_config"])
    assert ended.value.code == 0


@pytest.fixture
def small_data(tmp_path, monkeypatch):
    """A few random images of two classes, as CIFAR's files in data/ and as a folder in images/."""
    random = np.random.default_rng(0)
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *args: True)
    for source in (torchvision.datasets.CIFAR10, torchvision.datasets.CIFAR100):
        (folder := tmp_path / "data" / source.base_folder).mkdir(parents=True)
        for file, _ in (*source.train_list, *source.test_list):
            batch = {"data": random.integers(256, size=(16, 3072), dtype=np.uint8), "labels": [0, 1] * 8}
            (folder / file).write_bytes(pickle.dumps(batch))
        (folder / source.meta["filename"]).write_bytes(pickle.dumps({source.meta["key"]: ["a", "b"]}))
    for index in range(14):
        (folder := tmp_path / "images" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(20, 24, 3), dtype=np.uint8)).save(folder / f"{index}.png")


def run_small(run, command, *flags):
    recipe, table, small = RECIPES[command[0]]
    output = command.index("--output") if "--output" in command else len(command)
    return run(recipe, table, *command[1:output], *small.split(), "--batch_size", 4, *flags)


@pytest.mark.usefixtures("small_data")
@pytest.mark.parametrize("command", COMMANDS[1:], ids=lambda command: f"{command[0]} {command[2]}")
def test_a_command_runs_with_a_small_batch_norm_network(command, run):
    # On 8 pixels its last features have one position, where a last batch of one example would stop BatchNorm.
    images = "--dataset", "folder", "--data_dir", "images", "--image_size", 8
    rows = run_small(run, command, "--model", "small-resnet", *images)
    assert len(rows) == {"recipes/class_bounds.py": 2, "recipes/class_noise.py": 6, "recipes/prune.py": 9}[command[0]]


@pytest.mark.slow
@pytest.mark.usefixtures("small_data")
@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: f"{command[0]} {command[2]}")
def test_a_command_runs_with_its_pretrained_network(command, run):
    rows = run_small(run, command, "--image_size", 24, *["--fine_tune_epochs", 0] * ("--amounts" in command))
    changed = [float(row["mask changed by rescaling (%)"]) for row in rows if "path" in row.get("method", "")]
    assert rows
    assert not any(changed)


@pytest.mark.slow
def test_a_pretrained_resnet_is_timms_on_normalised_and_scaled_images():
    import timm

    net = models.build("pretrained-resnet18", torch.Size([1, 8, 8]), 1000, 40).eval()
    grey = torch.rand(2, 1, 8, 8)
    images = torchvision.transforms.functional.resize(grey.repeat(1, 3, 1, 1), [40, 40])
    images = torchvision.transforms.functional.normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()(images)
    torch.testing.assert_close(net(grey), expected, rtol=1e-3, atol=1e-3)


def test_weights_that_cannot_be_loaded_say_what_to_do(run, monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr(pytest.importorskip("timm"), "create_model", offline)
    with pytest.raises(SystemExit, match=r"resnet18\.a1_in1k could not be loaded.*HF_HOME"):
        run(class_bounds, "class_bounds", "--quick", "true", "--model", "pretrained-resnet18")
