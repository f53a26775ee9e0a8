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


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def as_wheel(clone):
    python("-m", "build", "--outdir", "dist", clone)
    return next(Path("dist").glob("*.whl"))


def as_git_url(clone):
    return f"git+{clone.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", [as_wheel, as_git_url])
def test_the_readmes_example_runs_on_an_installed_copy(source, tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, clone := tmp_path / "clone"], check=True)
    python("-m", "pip", "install", "--quiet", "--no-deps", "--target", site := tmp_path / "site", source(clone))
    example = re.search(r"```python\n(.*?)```", (clone / "README.md").read_text("utf-8"), re.S)[1]
    script = f"{USERS_OWN_CODE}\n{example}\nimport lightning_bounds\nprint(lightning_bounds.__file__)"
    printed = python("-c", script, env={**os.environ, "PYTHONPATH": str(site)})
    assert printed.splitlines()[-1] == str(site / "lightning_bounds/__init__.py")
    assert "lipschitz/log10_upper" in printed
    assert list(tmp_path.glob("runs/**/events.out.tfevents.*"))
    assert list(tmp_path.glob("runs/**/bounds_report.html"))
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"lightning_bounds"}
    assert (site / "lightning_bounds/py.typed").exists()
    assert list(site.glob("*.dist-info/licenses/LICENSE"))
