"""The C++ example in the docs, built as they say, against `generate`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.references import some_tokens
from torchchat.runner.api import load

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def greedy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    shutil.copytree(DOCS, folder / "docs")
    (commands,) = re.findall(
        r"^TORCH=.*\ng\+\+ (?:.*\\\n)*.*", (DOCS / "artifact.md").read_text(), re.MULTILINE
    )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    subprocess.run(commands, shell=True, cwd=folder, env=os.environ | {"PATH": path}, check=True)
    return folder / "greedy"


@pytest.mark.parametrize("tokens_a_call", [1, 16], ids=["static", "dynamic"])
def test_the_example_gives_generates_tokens(greedy, exported, tiny_folder, device, tokens_a_call):
    artifact = exported(tiny_folder, device=device, dtype="fp32", dynamic_shapes=tokens_a_call > 1)
    prompt = some_tokens(21)
    words = map(str, [greedy, artifact, device, tokens_a_call, 30, *prompt])
    printed = subprocess.run(list(words), env={}, stdout=subprocess.PIPE, text=True, check=True).stdout
    expected = load(artifact).generate(prompt, max_new_tokens=30, temperature=0, ignore_eos=True).token_ids
    assert list(map(int, printed.split())) == expected


def test_the_example_refuses_several_tokens_for_a_static_export(greedy, tiny_artifact):
    done = subprocess.run(
        [greedy, tiny_artifact, *["cpu", "4", "5", "1", "2", "3"]], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (1, "")
    assert "1 token a call" in done.stderr


def test_the_example_links_no_python(greedy, tiny_artifact):
    for file in greedy, tiny_artifact:
        assert "python" not in " ".join(
            re.findall(r"^\s*\S+", subprocess.getoutput(f"ldd {file}"), re.MULTILINE)
        )
