import pytest
from PIL import Image

import train
from tests.helpers.browser import CHROMIUM, DRIVER, Browser, tensorboard

EPOCHS = 3
NAMES = ["a (b)+ <i>*c*_d_", "café $x$"]
# For each chart: its title, and the number of points of each line or band that is drawn in it.
CHARTS = """find(document, "tf-custom-scalar-multi-line-chart-card, tf-custom-scalar-margin-chart-card").map(card => [
    card.title,
    find(card, "path.line[d], path.area[d]").map(path => path.getAttribute("d").split("L").length)
])"""


@pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs Debian's chromium and chromium-driver")
def test_a_recipes_charts_figures_and_findings_show_in_tensorboard(run, tmp_path):
    for index in range(40):
        (folder := tmp_path / "images" / NAMES[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((8, 8), 50).save(folder / f"{index}.png")
    arguments = "--dataset", "folder", "--data_dir", tmp_path / "images", "--image_size", 8, "--model", "mlp"
    run(train.train, "history", *arguments, "--epochs", EPOCHS)

    with tensorboard(tmp_path / "out") as address, Browser() as browser:
        browser.get(f"{address}#custom_scalars")
        charts = dict(browser.wait_for(CHARTS, lambda found: len(found) == 12 and all(lines for _, lines in found)))
        assert charts["Lipschitz bound above measured slope (log10)"].count(EPOCHS) >= 2
        assert charts["Output change: bound above measured (log10)"].count(EPOCHS - 1) >= 2
        assert charts["KL within layers, and by chance"].count(EPOCHS) >= 2
        for name in NAMES:
            assert {EPOCHS, 2 * EPOCHS} <= set(charts[name])  # A line, and a band that runs there and back.

        browser.get(f"{address}#images")
        widths = 'find(document, "tf-image-loader").flatMap(card => find(card, "img")).map(image => image.naturalWidth)'
        assert browser.wait_for(widths, lambda found: len(found) >= 6 and all(found))[:6] == [700] * 6

        browser.get(f"{address}#text")
        texts = 'find(document, "#markdown").map(element => element.textContent).join()'
        text = browser.wait_for(texts, lambda found: "Class gaps" in found)
        assert any(f"The largest gap is that of {name} (" in text for name in NAMES)
