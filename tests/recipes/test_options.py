import ast
from pathlib import Path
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


def test_each_recipes_help_has_a_title_and_a_text_for_each_option():
    files = list(Path(options.__file__).parents[1].glob("*.py"))
    assert len(files) > 20
    for file in files:
        *statements, guard = ast.parse(file.read_text("utf-8")).body
        name = guard.body[-1].value.args[0].id  # Of the function that is passed to `main`.
        (recipe,) = (statement for statement in statements if getattr(statement, "name", None) == name)
        title, _, texts = ast.get_docstring(recipe).partition("Args:")
        assert title.strip(), file
        assert all(f"{option.arg}: " in texts for option in recipe.args.args[1:]), file
