"""What a model's own code changes during a pass is undone, and what it merely holds is not looked at."""

import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.data import DataLoader

from lightning_bounds.errors import CannotMeasureError
from lightning_bounds.isolation import journal, model
from lightning_bounds.isolation.journal import unchanged
from lightning_bounds.isolation.model import untouched
from tests.helpers.stateful import STATEFUL, advancing, generator_function

X = torch.ones(2, 3)


class Running(nn.Module):
    def __init__(self, function, **held):
        super().__init__()
        self.layer, self.function = nn.Linear(3, 3), function
        vars(self).update(held)

    def forward(self, x):
        return self.function(self, x)


def in_forward(draw):
    return Running(lambda module, key: module.draw(key), draw=draw)


def in_a_hook(draw):
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, args, key: draw(key))
    return layer


def in_a_slot(draw):
    class Slotted(nn.Module):
        __slots__ = ("draw",)

        def forward(self, key):
            return self.draw(key)

    module = Slotted()
    module.draw = draw
    return module


def in_a_method_that_the_parent_calls(draw):
    class Child(nn.Module):
        def helper(self, key):
            return draw(key)

    module = Running(lambda module, key: module.child.helper(key))
    module.child = Child()
    return module


@pytest.mark.parametrize("place", [in_forward, in_a_hook, in_a_slot, in_a_method_that_the_parent_calls])
@pytest.mark.parametrize("kind", STATEFUL)
def test_the_pass_sees_the_state_and_leaves_it(kind, place):
    plain = place(STATEFUL[kind]())
    expected = [plain(key) for key in range(8)]
    module = place(STATEFUL[kind]())
    found = [module(0), module(1)]
    with untouched(module):
        assert module(2) == expected[2]
        with untouched(module):
            module(7), module(6)
        assert module(3) == expected[3]
        with unchanged([]):
            module(5)
        module(7)
    assert found + [module(key) for key in range(2, 8)] == expected


@pytest.mark.parametrize(
    "build",
    [generator_function, lambda: advancing(iter(DataLoader(range(9), batch_size=None)))],
    ids=["yield", "loader"],
)
def test_an_iterator_that_cannot_be_copied_is_refused_and_not_advanced(build):
    module = in_forward(build())
    with pytest.raises(CannotMeasureError, match="iterator that cannot be copied"), untouched(module):
        module(0)
    assert module(0) == 0


WRITES = {
    "to a child's weight": lambda module, x: module.layer.weight.data.mul_(2),
    "through parameters()": lambda module, x: [parameter.detach().zero_() for parameter in module.parameters()],
    "through state_dict()": lambda module, x: module.state_dict()["layer.bias"].add_(1),
    "through a list": lambda module, x: module.listed[0].data.add_(1),
    "to a view, with out=": lambda module, x: torch.add(x[0], 1, out=module.bank[1]),
    "resizing": lambda module, x: module.bank.resize_(9, 9).fill_(1),
    "in a norm that is switched to training": lambda module, x: module.norm.train()(x),
    "freezing": lambda module, x: module.layer.requires_grad_(False),
    "a new parameter": lambda module, x: setattr(module.layer, "weight", nn.Parameter(x)),
    "a new buffer": lambda module, x: module.layer.register_buffer("late", x),
    "a new child": lambda module, x: module.layer.add_module("late", nn.Linear(1, 1)),
    "a new hook": lambda module, x: module.layer.register_forward_hook(lambda *_: 1 / 0),
    "in a module that is no child": lambda module, x: module.hidden[0](x),
}


@pytest.mark.parametrize("handed_out_bytes", [model.HANDED_OUT_BYTES, 0], ids=["copied", "watched"])
@pytest.mark.parametrize("write", WRITES)
def test_writes_to_tensors_and_tables_are_undone(write, handed_out_bytes, monkeypatch):
    def state():
        tensors = [*module.state_dict().items(), *module.hidden[0].state_dict().items()]
        return [(name, tensor.tolist()) for name, tensor in tensors], repr(module.layer(X))

    monkeypatch.setattr(model, "HANDED_OUT_BYTES", handed_out_bytes)
    module = Running(WRITES[write], hidden=[nn.BatchNorm1d(3)])
    module.norm, module.listed = nn.BatchNorm1d(3), [module.layer.bias]
    module.register_buffer("bank", torch.zeros(2, 3))
    before = state()
    with untouched(module):
        module(X)
    assert state() == before


@pytest.mark.filterwarnings("ignore:.*not writable")
def test_an_interrupted_undoing_is_completed(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(journal.snapshots, "of_array", lambda _: interrupt)
    module = Running(lambda module, x: (module.seen.append(x), module.array), seen=[], array=np.zeros(1))
    with pytest.raises(KeyboardInterrupt), untouched(module):
        module(X)
    assert (module.seen, module.training, "__getattribute__" in vars(Running)) == ([], True, False)


def test_expanded_and_read_only_tensors_are_not_written_back(tmp_path):
    np.save(tmp_path / "table.npy", np.ones(3, np.float32))
    mapped = torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r"))
    module = Running(lambda module, x: module.wide + module.mapped, wide=torch.ones(3).expand(2, 3), mapped=mapped)
    with untouched(module):
        assert module(X).sum() == 12


def test_ordinary_layers_run_without_a_dispatch_mode_or_a_copy(monkeypatch):
    copied = []
    monkeypatch.setattr(model.SavedTensors, "_save", lambda self, data: copied.append(data))
    module = Running(lambda module, x: (module.body(x), _get_current_dispatch_mode()))
    module.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.TransformerEncoderLayer(4, 1, 4), nn.GRU(4, 2))
    with untouched(module):
        assert module(X)[1] is None
    assert copied == []


def test_a_model_that_takes_hold_of_much_is_watched_from_its_second_pass(monkeypatch):
    monkeypatch.setattr(model, "HANDED_OUT_BYTES", 8)
    module, modes = Running(lambda module, x: (module.layer.weight.data.add_(1), _get_current_dispatch_mode())), []
    before = module.layer.weight.tolist()
    for _ in range(2):
        with untouched(module):
            modes.append(module(X)[1] is not None)
    assert (modes, module.layer.weight.tolist()) == ([False, True], before)


def test_what_is_merely_held_is_not_looked_at(monkeypatch):
    class Helper:
        def __init__(self):
            self.seen, self.records = [], records

        def hook(self, module, args, output):
            self.seen.append(output)

    saved, records = [], [{"row": row} for row in range(10)]
    of_container = journal.snapshots.of_container
    monkeypatch.setattr(journal.snapshots, "of_container", lambda found: saved.append(found) or of_container(found))
    module = Running(lambda module, x: module.layer(x), records=records, helper=Helper())
    module.layer.register_forward_hook(module.helper.hook)
    with untouched(module):
        module(X)
    assert any(found is module.helper.seen for found in saved)
    assert not any(found is records for found in saved)


def test_an_array_too_large_to_copy_cannot_be_written_to(monkeypatch):
    monkeypatch.setattr(journal, "ARRAY_BYTES", 8)
    module = Running(lambda module, x: module.bank.fill(1), bank=np.zeros(4))
    with pytest.raises(ValueError, match="read-only"), untouched(module):
        module(X)
    assert module.bank.flags.writeable
    assert not module.bank.any()


def test_plugins_that_the_pass_imports_stay_registered(tmp_path, monkeypatch):
    (tmp_path / "own_formats.py").write_text(
        "OPENERS, is_ready = {}, False\n"
        "def decode(module, x):\n"
        "    global is_ready\n"
        "    if not is_ready:\n"
        "        import own_plugin\n"
        "        is_ready = True\n"
        "    return OPENERS['raw'](x)\n"
    )
    (tmp_path / "own_plugin.py").write_text("import own_formats\nown_formats.OPENERS['raw'] = abs\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = Running(__import__("own_formats").decode)
    try:
        with untouched(module):
            module(-1)
        assert module(-1) == 1
    finally:
        del sys.modules["own_formats"], sys.modules["own_plugin"]


def test_a_librarys_lazily_loaded_plugins_stay_loaded(monkeypatch):
    Image = pytest.importorskip("PIL.Image")
    monkeypatch.setattr(Image, "ID", [])
    module = Running(lambda module, x: Image.register_open("MINE", print))
    monkeypatch.setitem(Image.OPEN, "MINE", None)
    with untouched(module):
        module(X)
    assert (Image.ID, Image.OPEN["MINE"][0]) == (["MINE"], print)


def test_classes_are_left_as_they_were():
    class Guarded(Running):
        def __getattribute__(self, name):
            return 7 if name == "answer" else super().__getattribute__(name)

    module = Running(lambda module, x: module.child(x))
    module.child = Guarded(lambda module, x: module.answer)
    before = dict(vars(Running)), dict(vars(Guarded))
    with untouched(module):
        assert module(X) == 7
    assert (dict(vars(Running)), dict(vars(Guarded))) == before


def test_a_seed_reaches_a_generator_when_it_is_read():
    def draw(seed):
        with unchanged([function], seed=seed):
            return function(1)

    function = STATEFUL["many generators"]()
    assert draw(0) == draw(0) != draw(1)
