"""Imports run one way, and each verb loads only what it needs."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["models", "quantize", "exporter", "runner"]
REPORT_MODULES = """
import atexit, sys
from pathlib import Path
atexit.register(lambda: Path(sys.argv[1]).write_text(" ".join(sys.modules)))
from torchchat.runner.cli.main import main
raise SystemExit(main(sys.argv[2:]))
"""


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    forbidden = [f"torchchat.{above}" for above in LAYERS[LAYERS.index(layer) + 1 :]]
    forbidden += [*LAYERS, "tests", "transformers"]
    files = list((ROOT / layer).rglob("*.py"))
    assert files
    faults = [(path, name) for path in files for name in imported_names(path) if within(name, forbidden)]
    assert faults == []


def within(name, packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


@pytest.fixture
def modules_of(tmp_path):
    def run(*argv):
        listing = tmp_path / "modules"
        command = [sys.executable, "-c", REPORT_MODULES, listing, *argv]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return listing.read_text().split()

    return run


@pytest.mark.parametrize("verb", [[], ["export"], ["generate"], ["inspect"], ["bench"]])
def test_help_imports_no_torch(modules_of, verb):
    assert "torch" not in modules_of(*verb, "--help")


def test_list_imports_no_torch(modules_of, tmp_path):
    assert "torch" not in modules_of("list", "--model-directory", tmp_path)


def test_inspect_imports_no_torch(modules_of, tiny_artifact):
    assert "torch" not in modules_of("inspect", tiny_artifact)


def test_running_an_artifact_imports_no_compiler_and_no_hub(modules_of, tiny_folder, tiny_artifact):
    modules = modules_of("generate", tiny_folder, "--dso-path", tiny_artifact, "--max-new-tokens", "2")
    heavy = ["torchchat.exporter", "torchchat.models.decoder", "torch._dynamo", "torch._inductor.compile_fx"]
    heavy += ["transformers", "huggingface_hub", "rich", "jinja2", "triton"]
    assert "torchchat.runner.backends.aoti.dso" in modules
    assert [name for name in modules if within(name, heavy)] == []
