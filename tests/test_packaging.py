"""The package as a user gets it: built or fetched from git, and run far from the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# What the README's example takes for granted.
USERS_OWN_CODE = """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

model = Model()
train_loader, val_loader = (torch.utils.data.DataLoader([(torch.randn(4), i % 3) for i in range(30)], 30) for _ in "tv")
"""
TRAINING_SCRIPT = """
import lightning_bounds
from lightning.pytorch.cli import LightningCLI

class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return train_loader

    def val_dataloader(self):
        return val_loader

if __name__ == "__main__":
    LightningCLI()
"""
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("installation")]


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def as_wheel(clone):
    python("-m", "build", "--outdir", clone.parent / "dist", clone)
    return next((clone.parent / "dist").glob("*.whl"))


def as_git_url(clone):
    return f"git+{clone.as_uri()}"


@pytest.fixture(scope="module", params=[as_wheel, as_git_url])
def installation(request, tmp_path_factory):
    """The clone, and the folder that the package was installed into from there."""
    folder = tmp_path_factory.mktemp("installation")
    subprocess.run(["git", "clone", "--quiet", ROOT, clone := folder / "clone"], check=True)
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site := folder / "site", request.param(clone))
    return clone, site


def test_the_readmes_example_runs_on_an_installed_copy(installation, tmp_path):
    clone, site = installation
    example = re.search(r"```python\n(.*?)```", (clone / "README.md").read_text("utf-8"), re.S)[1]
    script = f"{USERS_OWN_CODE}\n{example}\nimport lightning_bounds\nprint(lightning_bounds.__file__)"
    printed = python("-c", script, env={**os.environ, "PYTHONPATH": str(site)})
    assert printed.splitlines()[-1] == str(site / "lightning_bounds/__init__.py")
    assert "lipschitz/log10_upper" in printed
    assert list(tmp_path.glob("runs/**/events.out.tfevents.*"))
    assert list(tmp_path.glob("runs/**/bounds_report.html"))
    installed = {"lightning_bounds", "lightning_bounds_command.py", "bin", "__pycache__"}
    assert {path.name.partition("-")[0] for path in site.iterdir()} == installed
    assert (site / "lightning_bounds/py.typed").exists()
    assert list(site.glob("*.dist-info/licenses/LICENSE"))


def test_both_subcommands_work_on_an_installed_copy(installation):
    _, site = installation
    environment = {**os.environ, "PYTHONPATH": str(site)}

    def command(*arguments):
        options = {"check": True, "stdout": subprocess.PIPE, "text": True, "env": environment}
        return subprocess.run([site / "bin/lightning-bounds", *arguments], **options).stdout

    Path("train.py").write_text(USERS_OWN_CODE + TRAINING_SCRIPT)
    flags = "--model=Model", "--data=Data", "--trainer.max_epochs=2", "--trainer.devices=1"
    python("train.py", "fit", *flags, "--trainer.callbacks+=BoundsMonitor", env=environment)
    run = Path("lightning_logs/version_0")
    assert "report.html" in command("report", run)
    assert "Lipschitz constant" in Path("report.html").read_text("utf-8")
    assert "true error is at most" in command("audit", run / "config.yaml", run, "--model", "train.Model")
    assert "epoch=1-step=2.ckpt" in Path("audit.html").read_text("utf-8")
