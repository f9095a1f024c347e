"""The wheel holds the whole package, and works away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ("models/", "quantize/", "exporter/", "runner/")

pytestmark = pytest.mark.skipif(
    not (ROOT / ".git").exists(), reason="compares with the files that git tracks"
)


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def tracked():
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    return [name for name in names if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def wheel(tracked, tmp_path_factory):
    """Built from an sdist of a clean copy, so that no earlier build's leftovers can fill a gap."""
    copy = tmp_path_factory.mktemp("source")
    for name in tracked:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=copy)
    return next((copy / "dist").glob("*.whl"))


def test_the_wheel_holds_every_tracked_file_of_the_packages(wheel, tracked):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    shipped = {name for name in names if ".dist-info/" not in name}
    assert shipped == {f"torchchat/{name}" for name in tracked if name.startswith(PACKAGES)}
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_installed_command_exports_and_generates_beside_a_users_own_packages(
    wheel, tiny_folder, tiny_artifact, tmp_path
):
    site, project = tmp_path / "site", tmp_path / "project"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    for name in PACKAGES:
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text("raise RuntimeError('this is the user\\'s package')")
    options = {"cwd": project, "env": os.environ | {"PYTHONPATH": f"{project}:{site}"}}
    where = run(sys.executable, "-c", "import torchchat.runner as r; print(r.__file__)", **options)
    assert Path(where.strip()).is_relative_to(site)

    # The shared export has filled the compile cache. Without one small program, a worker must start.
    programs = Path(os.environ["TORCHCHAT_CACHE"]) / "programs"
    for entry in programs.glob("embed-*"):
        entry.unlink()
    command = site / "bin" / "torchchat"
    flags = ["--quantize", "desktop", "--dtype", "fp32", "--device", "cpu", "--output-dso", "model.so"]
    summary = run(command, "export", tiny_folder, *flags, **options)
    assert list(programs.glob("embed-*"))
    assert all(word in summary for word in ("Before", "After", "Weights", "Cache", "model.so"))

    from torchchat.runner.api import load

    record = run(
        command, "generate", "--dso-path", "model.so", "--prompt", "Once", "--seed", "1", "--json", **options
    )
    assert json.loads(record)["token_ids"] == load(tiny_artifact).generate("Once", seed=1).token_ids
