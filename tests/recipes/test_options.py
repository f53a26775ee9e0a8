from typing import Literal

import pytest

from common import options


@pytest.fixture
def parsed(run):
    """Gives the options that a recipe with choices receives."""

    def parse(*arguments):
        def recipe(
            run: options.Run,
            model: Literal["mlp", "ResNet-18"] = "mlp",
            norms: tuple[Literal["linf", "l2"], ...] = ("linf",),
            split: Literal["train", "test"] | None = None,
            title: str = "",
        ):
            found.extend([model, norms, split, title])
            run.save_csv("table", [{"model": model}])

        found = []
        run(recipe, "table", *arguments)
        return found

    return parse


def test_choices_are_taken_in_any_case_and_arrive_as_declared(parsed, tmp_path):
    expected = ["ResNet-18", ("l2", "linf"), "test", "MLP"]
    assert parsed("--model=RESNET-18", "--norms=[L2, Linf]", "--split", "Test", "--title=MLP") == expected
    (tmp_path / "options.yaml").write_text("model: resnet-18\nnorms: [L2, LINF]\nsplit: TEST\ntitle: MLP\n")
    assert parsed("--config=options.yaml") == expected
    assert parsed() == ["mlp", ("linf",), None, ""]


def test_another_word_is_refused_with_the_choices(parsed, capsys):
    with pytest.raises(SystemExit):
        parsed("--model=vgg")
    assert "ResNet-18" in capsys.readouterr().err.partition("error")[2]
