import shutil

import pytest

from tests.helpers.supersample import Watched, experiment, keeping


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder, modules = tmp_path_factory.mktemp("finished"), []
    names = ["a/b", "$c$ (d)", "e"]
    results = experiment(folder, keeping(modules, Watched), runs=3, supersamples=2, class_names=names).run()
    return folder, results, modules[2:]


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "runs")
