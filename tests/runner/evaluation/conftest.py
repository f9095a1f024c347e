import shutil

import pytest
from safetensors.torch import load_file, save_file

from torchchat.runner.cli.main import main


@pytest.fixture
def run_eval(capsys):
    def run(*argv, status=0):
        code = main(["eval", *map(str, argv)])
        out, err = capsys.readouterr()
        assert code == status, err
        return out, err

    return run


@pytest.fixture(scope="session")
def damaged_folder(tiny_folder, tmp_path_factory):
    """Its logits are NaN."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("model") / "damaged")
    weights = load_file(tiny_folder / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"] * float("nan")
    save_file(weights, folder / "model.safetensors")
    return folder
