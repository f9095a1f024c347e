"""The `server` and `browser` verbs."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from torchchat.runner.cli.main import main

ROOT = Path(__file__).parents[3]


def test_sigterm_finishes_a_stream_and_the_log_holds_no_prompt(tiny_artifact):
    command = [sys.executable, "torchchat.py", "server", "--dso-path", tiny_artifact, "--port", "0", "-v"]
    environment = os.environ | {"TORCHCHAT_API_KEY": "sesame"}
    with subprocess.Popen(
        [*command, "--max-batch-size", "1"], cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Listening on ")).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            http = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="sesame", max_retries=0, http_client=http)
            assert http.get(f"{url}/v1/private?private").status_code == 401
            stream = client.completions.create(
                model="tiny", prompt="private", n=32, stream=True, extra_body={"ignore_eos": True}
            )
            process.send_signal(signal.SIGTERM)
            assert sum(chunk.choices[0].finish_reason == "length" for chunk in stream) == 32
            assert process.wait(60) == 0
        finally:
            process.kill()
        log = process.stderr.read()
    assert "/v1/completions 200" in log and "private" not in log and "sesame" not in log


def test_a_port_in_use_is_refused_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["server", "--dso-path", "absent.so", "--port", str(taken.getsockname()[1])]) == 2
    assert "Change --host or --port" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag", [("--api-key", ""), ("--port", "70000"), ("--allow-origin", "*"), ("--allow-host", "a:1")]
)
def test_a_bad_flag_is_named(capsys, flag):
    assert main(["server", "--dso-path", "absent.so", "--port", "0", *flag]) == 2
    assert flag[0] in capsys.readouterr().err
