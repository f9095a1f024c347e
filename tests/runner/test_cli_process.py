"""What only a real process shows: pipes, signals and encodings."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCHER = Path(__file__).parents[2] / "torchchat.py"
PATIENCE_S = 120  # only so that a hang fails


@pytest.fixture
def endless(tiny_artifact, tmp_path):
    """A generation that has started to print, and the file that holds its stderr."""
    command = [sys.executable, LAUNCHER, "generate", tiny_artifact, "--num-samples", "1000000"]
    with (
        (tmp_path / "stderr").open("wb") as stderr,
        subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=stderr,
            # A test run in the background of a shell inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
    ):
        try:
            assert process.stdout.readline().startswith(b"--------")
            yield process, tmp_path / "stderr"
        finally:
            process.kill()


def complaints(log):
    usual = ("Loaded ", "Time ", "Bandwidth ", "Stopped ")
    return [line for line in log.read_text().splitlines() if line and not line.startswith(usual)]


def test_a_closed_pipe_ends_it_quietly(endless):
    process, log = endless
    process.stdout.close()
    assert process.wait(PATIENCE_S) == 141
    assert complaints(log) == []


def test_ctrl_c_ends_it_quietly(endless):
    process, log = endless
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=PATIENCE_S)
    assert process.returncode == 130
    assert complaints(log) == []


def test_a_prompt_on_stdin_survives_an_ascii_terminal(tiny_artifact):
    result = subprocess.run(
        [sys.executable, LAUNCHER, "generate", tiny_artifact, "--prompt-file", "-", "--max-new-tokens", "1"],
        input="\ufeffnaïve\r\nend".encode(),
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr
    assert b"-\nna?ve\nend" in result.stdout
