"""Fine-tuning real models with `BoundsMonitor()` and no arguments."""

import pytest
import torch
from sklearn.datasets import load_digits
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_bounds import BoundsMonitor, MonitorWarning, log10_path_norm
from tests.helpers.harness import Classifier, assert_has, fit, gaps_of, said, seed_all, training_state
from tests.oracles.gaps import expected_gaps

pytestmark = pytest.mark.slow


class FineTuned(Classifier):
    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=1e-4)


def adapted(net, method, lora_targets, head):
    import peft

    if method == "lora":
        return peft.get_peft_model(net, peft.LoraConfig(r=8, target_modules=lora_targets, modules_to_save=[head]))
    if method == "frozen":
        net.requires_grad_(False).eval().get_submodule(head).requires_grad_(True).train()
    return net


def fine_tune(build, data):
    states = []
    for monitors in ([], [BoundsMonitor()]):
        seed_all()
        fit(module := build(), *monitors, data=data)
        states.append(({name: t.clone() for name, t in module.state_dict().items()}, training_state(torch.nn.Module())))
    torch.testing.assert_close(states[0][0], states[1][0], rtol=0, atol=0)
    assert states[0][1] == states[1][1]
    return module.net.eval(), monitors[0]


@pytest.mark.parametrize("method", ["full", "frozen", "lora"])
def test_resnet18(method):
    import timm

    def build():
        net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
        return FineTuned(adapted(net, method, ["conv2"], "fc"))

    digits = load_digits()
    images = functional.interpolate(torch.tensor(digits.images[:96]).float()[:, None] / 16, 48).repeat(1, 3, 1, 1)
    labels = torch.tensor(digits.target[:96])
    train, val = TensorDataset(images[:64], labels[:64]), TensorDataset(images[64:], labels[64:])
    net, monitor = fine_tune(build, (DataLoader(train, 16, shuffle=True), DataLoader(val, 16)))
    record = monitor.history[-1]
    assert_has(record, {**gaps_of(net, train, val), "path_norm/log10_l1": log10_path_norm(net, images)}, 1e-4)
    assert record["lipschitz/log10_measured"] < record["lipschitz/log10_upper"]
    assert sum(key.startswith("cross_layer_pearson/") for key in record) == (36 if method == "lora" else 20)
    assert "Skipped" not in said(monitor)


@pytest.mark.parametrize("method", ["full", "frozen", "lora"])
def test_distilbert(method):
    import transformers

    name = "distilbert/distilbert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    opinions = [("dull", 0), ("a joy to watch", 1), ("far too long", 0), ("superb", 1)]
    rows = [(f"the {thing} was {opinion}", y) for thing in ("film", "play", "very old book") for opinion, y in opinions]

    def collate(items):
        batch = tokenizer([text for text, _ in items], padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor([label for _, label in items])
        return batch

    def build():
        net = transformers.AutoModelForSequenceClassification.from_pretrained(name).train()
        return FineTuned(adapted(net, method, ["q_lin", "v_lin"], "classifier"), lambda self, b: self.net(**b).loss)

    train, val = rows[:8], rows[8:]
    data = DataLoader(train, 4, shuffle=True, collate_fn=collate), DataLoader(val, 3, collate_fn=collate)
    # Hugging Face's attention looks at the mask's values to choose its kernel.
    with pytest.warns(MonitorWarning, match="Skipped the Lipschitz bound, the path-norm and the l2 bound"):
        net, monitor = fine_tune(build, data)
    record, batches = monitor.history[-1], [collate(split) for split in (train, val)]
    assert_has(record, expected_gaps(*(t for b in batches for t in (net(**b).logits, b["labels"]))), 1e-4)
    assert sum(key.startswith("cross_layer_alignment/") and "lin1-" in key and "lin2" in key for key in record) == 6
    assert "lipschitz/log10_measured" in record
    assert "path_norm/log10_l1" not in record
    assert said(monitor).count("path-norm") == 1
