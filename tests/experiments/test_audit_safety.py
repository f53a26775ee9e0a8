"""An audit leaves everything as it was, and names what it cannot use."""

import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_bounds as lb
from tests.helpers.audits import TEST, audited, saved_run
from tests.helpers.harness import TRAIN, VAL, Classifier, all_values, assert_has, fit, mlp, training_state

pytestmark = pytest.mark.may_warn("only a full checkpoint")


class Remembering(Classifier):
    """Keeps results from validation and from checkpoints, draws numbers, logs a text, and may raise."""

    def __init__(self, error=None):
        super().__init__()
        self.outputs, self.loaded, self.error = [], None, error

    def on_load_checkpoint(self, checkpoint):
        self.loaded = checkpoint["epoch"]

    def on_validation_end(self):
        if self.loaded is not None:
            self.logger.experiment.add_text("outputs", str(self.outputs))

    def validation_step(self, batch, batch_idx):
        self.outputs.append(self.loss(batch) + torch.rand(()))
        if batch_idx == 1 and self.error is not None and self.loaded == 0:
            raise self.error


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.may_warn("Skipped the checkpoint")
@pytest.mark.parametrize("error", [None, RuntimeError("boom"), KeyboardInterrupt(), MemoryError()], ids=repr)
def test_the_model_the_generators_and_the_files_are_left_as_they_were(error):
    paths, module = saved_run(Classifier()), Remembering()
    trainer, generator = fit(module, max_epochs=1), torch.Generator().manual_seed(1)
    module.error = error
    module.loss(TRAIN[:8]).backward()
    module.net[1].eval()

    def state():
        weights = [
            (id(weight), weight.data_ptr(), weight.dtype, weight.grad.tolist()) for weight in module.parameters()
        ]
        own = len(module.outputs), module.loaded, module.dtype, module.trainer is trainer, sorted(vars(module))
        process = generator.get_state().tolist(), files(), signal.getsignal(signal.SIGINT), torch.is_grad_enabled()
        return training_state(module), weights, own, process

    before = state()
    options = {"val_loader": DataLoader(VAL, 25, generator=generator), "trainer_options": {"precision": "64-true"}}
    if isinstance(error, KeyboardInterrupt | MemoryError):
        with pytest.raises(type(error)):
            audited(module, paths, **options)
    else:
        result = audited(module, paths, **options)
        assert [record["epoch"] for record in result.history] == [0, 1][bool(error) :]
        assert error is None or "RuntimeError: boom" in result.skipped[paths[0]]
    assert state() == before


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_each_unusable_checkpoint_is_named_and_the_rest_go_on():
    good = saved_run(module := Classifier(), max_epochs=1)[0]
    content, saved = good.read_bytes(), torch.load(good, weights_only=True)
    weights = module.net[0].weight.detach().numpy().tobytes()
    broken = {"empty": b"", "cut": content[: len(content) // 2], "text": b"hello"}
    for name, data in (broken | {"flipped": content.replace(weights, weights[::-1])}).items():
        Path(name).write_bytes(data)
    torch.save(saved | {"state_dict": Classifier(mlp(5)).state_dict()}, "wider")
    torch.save(saved | {"state_dict": {"other.weight": torch.ones(2)}}, "foreign")
    torch.save(saved | {"extra": Payload()}, "code")
    newer = {"ErrorBoundMonitor": {"memory": {"error_bound": [{"format_version": 99}]}}}
    torch.save(saved | {"callbacks": newer}, "newer")
    torch.save([1, 2], "list")
    os.mkdir("folder")
    reasons = dict.fromkeys([*broken, "flipped"], "damaged") | dict.fromkeys(["wider", "foreign"], "does not fit")
    reasons |= {"code": "mkdir", "list": "neither", "folder": "without `.ckpt`", "missing": "no such file"}
    reasons["newer"] = "format 99"
    with pytest.warns(lb.MonitorWarning, match="Skipped the checkpoint") as caught:
        result = audited(Classifier(), [*reasons, good, good.absolute()])
    page = result.save_html("pages/audit.html").read_text("utf-8")
    for name, reason in reasons.items():
        assert reason in result.skipped[Path(name)]
        texts = " ".join(str(warning.message) for warning in caught), str(result.findings), page
        assert all(f"Skipped the checkpoint {name}." in text for text in texts)
    assert [record["checkpoint"] for record in result.history] == [str(good)]
    assert_has(result.history[0], all_values(module.net))
    assert not Path("ran").exists()


@pytest.mark.may_warn("none of that model's weights")
def test_weights_that_a_checkpoint_lacks_are_the_models_and_not_the_last_checkpoints():
    module, other = Classifier(mlp(noisy=False)), Classifier(mlp(noisy=False))
    module.strict_loading = False
    torch.save(other.state_dict(), "whole")
    torch.save({name: value for name, value in other.state_dict().items() if name.startswith("net.2")}, "head")
    torch.save({"other.weight": torch.ones(2)}, "foreign")
    result = audited(module, ["whole", "head", "foreign"])
    assert_has(result.history[1], all_values(nn.Sequential(*module.net[:2], other.net[2])))
    assert any("lacks net.0.weight" in note for note in result.checkpoints[1].notes)
    assert list(result.skipped) == [Path("foreign")]


def test_the_weights_as_they_are_survive_a_setup_that_builds_the_layers_anew():
    class Rebuilding(Classifier):
        def setup(self, stage):
            self.net[0].reset_parameters()
            self.net = mlp()

    fit(module := Rebuilding(), max_epochs=1)
    net = module.net
    assert_has(audited(module).history[0], all_values(net))
    assert module.net is net


@pytest.mark.may_warn("NaN")
def test_one_checkpoints_trouble_does_not_linger_and_a_folder_is_taken_by_numbers():
    os.mkdir("run")
    state = Classifier().state_dict()
    torch.save(state, "run/epoch=10.ckpt")
    torch.save(
        {name: value * torch.nan if "weight" in name else value for name, value in state.items()}, "run/epoch=9.ckpt"
    )
    first, last = audited(Classifier(), Path("run")).checkpoints
    assert (first.path.name, "NaN" in str(first.findings), "NaN" in str(last.findings)) == ("epoch=9.ckpt", True, False)


def test_the_page_has_each_checkpoint_its_guarantee_and_the_pictures_of_a_leak():
    def module():
        return Classifier(nn.Sequential(nn.Flatten(), nn.Linear(64, 3)))

    images = TensorDataset(torch.rand(100, 1, 8, 8), torch.arange(100) % 3)
    data = [DataLoader(TensorDataset(*images[rows]), 30) for rows in (slice(60), slice(55, 100))]
    paths = saved_run(module(), data=data)
    result = audited(module(), paths, train_loader=data[0], val_loader=data[1], class_names=["<b>", "cat", "dog"])
    page = result.save_html("audit.html").read_text("utf-8")
    assert all(path.name in page for path in paths)
    assert all(text in page for text in ("data:image/png", "&lt;b&gt;", "divided over 2 checkpoints"))


@pytest.mark.parametrize("progress", [True, False])
def test_progress_is_shown_unless_it_is_turned_off(progress, capsys):
    audited(Classifier(), val_loader=None, test_loader=DataLoader(TEST, 60), progress=progress)
    printed = capsys.readouterr()
    assert ("Auditing: 100%" in printed.err, printed.out) == (progress, "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"module": mlp()}, "must be a LightningModule"),
        ({"val_loader": None}, "needs held-out data"),
        ({"datamodule": DataLoader(VAL)}, "must be a LightningDataModule"),
        ({"checkpoints": {"state_dict": {}}}, "must be the paths"),
        ({"checkpoints": 3}, "must be the paths"),
        ({"delta": 5}, "`delta`"),
        ({"certified_radius": -1}, "`certified_radius`"),
        ({"class_names": ["one"]}, "`class_names` has 1"),
        ({"trainer_options": {"limit_val_batches": 1}}, "takes only"),
        ({"trainer_options": {"accelerator": "cpu", "devices": 2}}, "one device"),
    ],
)
def test_mistakes_in_the_arguments_are_raised(options, message):
    with pytest.raises(lb.ConfigurationError, match=message):
        audited(**{"module": Classifier(), **options})
