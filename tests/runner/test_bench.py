import copy
import json
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from torchchat.models.artifact.container import open_artifact
from torchchat.runner import api, engine
from torchchat.runner import model as loaded_model
from torchchat.runner.backends.base import Backend
from torchchat.runner.bench import measure, memory
from torchchat.runner.bench.baseline import Baseline
from torchchat.runner.cli.main import main
from torchchat.runner.cli.parser import parse_arguments
from torchchat.runner.engine import job

BANDWIDTH = 1e9


class ScriptedBackend(Backend):
    """Keeps its own clock: 10 ms a call, 1 ms a token, 2 s more for the first call. Always says EOS."""

    def __init__(self, description):
        super().__init__(description, torch.device("cpu"))
        self.now = 0.0
        self.delays = {0: 2.0}
        self.calls = 0

    def chunk_size(self, remaining):
        return remaining

    def run_chunk(self, tokens, start, slot):
        self.now += 0.010 + 0.001 * len(tokens) + self.delays.get(self.calls, 0)
        self.calls += 1
        return torch.zeros(len(tokens), 1)

    def run_step(self, tokens, placement):
        return self.run_head(self.run_chunk(tokens, 0, 0))

    def run_head(self, hidden):
        logits = torch.zeros(1, self.description.config.vocab_size)
        logits[0, 2] = 100
        return logits


@pytest.fixture
def scripted(tiny_artifact, monkeypatch):
    """A model on a scripted clock, which `api.load` returns."""
    artifact = open_artifact(tiny_artifact)
    artifact.file.close()
    backend = ScriptedBackend(artifact.manifest.model)
    for module in loaded_model, job:
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: backend.now))
    model = api.Model(engine.Engine(backend, artifact.text), "eager", load_s=0.5)
    monkeypatch.setattr(api, "load", lambda *_, **__: model)
    monkeypatch.setattr(measure, "read_bandwidth", lambda _: BANDWIDTH)
    return model


@pytest.fixture
def report(scripted):
    return measure.benchmark(lambda: scripted, [10, 40], [20], new_tokens=8, repeats=3)


@pytest.fixture
def stored(tmp_path):
    def store(content):
        (tmp_path / "baseline.json").write_text(json.dumps(content))
        return tmp_path / "baseline.json"

    return store


def test_a_slow_first_call_counts_only_as_warm_up(report, scripted):
    assert 2 < report["warm_up_s"] < 2.2
    assert report["load_s"] == 0.5
    assert [row["time_to_first_token_s"] for row in report["prefill"]] == pytest.approx([0.020, 0.050])
    assert [row["tokens_per_s"] for row in report["prefill"]] == pytest.approx([500, 800])
    assert [row["depth"] for row in report["decode"]] == [0, 20]
    assert [row["tokens_per_s"] for row in report["decode"]] == pytest.approx([1 / 0.011] * 2)
    step_bytes = scripted.description.bytes_read_per_token(25)
    assert report["decode"][1]["bandwidth_share"] == pytest.approx(step_bytes / 0.011 / BANDWIDTH)


def test_generate_also_keeps_a_slow_first_call_apart(scripted, capsys):
    assert main(["generate", "scripted", "--ignore-eos", "--max-new-tokens", "11"]) == 0
    out, err = capsys.readouterr()
    assert "Time to load model: 0.50 sec\nTime to warm up: 2.0" in err
    assert out.splitlines()[-4:] == [  # 16 ms for the prompt's 6 tokens, then 10 steps of 11 ms
        "Average tokens/sec: 87.30",
        "Average tokens/sec (total): 87.30",
        "Average tokens/sec (first token): 62.50",
        "Average tokens/sec (next tokens): 90.91",
    ]


def test_one_disturbed_repeat_does_not_move_the_median(report, scripted):
    backend = scripted.engine.backend
    backend.delays[2 * backend.calls - 2] = 5.0  # in the last run of a second, equal benchmark
    before = backend.now
    again = measure.benchmark(lambda: scripted, [10, 40], [20], new_tokens=8, repeats=3)
    assert backend.now > before + 5
    assert again["decode"][1]["tokens_per_s"] == pytest.approx(1 / 0.011)


def test_peak_memory_sees_what_was_freed_again():
    with memory.AnonymousPeak() as before:
        pass
    with memory.AnonymousPeak() as peak:
        block = np.ones(200_000_000, dtype=np.uint8)
        for _ in range(3000):
            if peak.bytes > before.bytes + 150e6:
                break
            time.sleep(0.01)
        del block
    assert peak.bytes > before.bytes + 150e6


def test_an_artifact_is_measured_and_the_bandwidth_buffer_is_not_its_memory(
    tiny_artifact, capsys, monkeypatch
):
    monkeypatch.setitem(memory._BUFFER_BYTES, "cpu", 300_000_000)
    with memory.AnonymousPeak() as before:
        pass
    assert main(["bench", str(tiny_artifact), "--repeats", "1", "--max-new-tokens", "4", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format_version"], report["versions"]["torch"]) == (1, torch.__version__)
    assert (report["experiment"]["mode"], report["experiment"]["prompt_tokens"]) == ("static", [32])
    assert report["hardware"]["cpu"]
    assert report["plain_callable_tokens_per_s"] > 0
    assert report["read_bytes_per_s"] > 0
    assert 0 < report["peak_memory_bytes"] < before.bytes + 200e6


def test_the_exit_status_tells_a_regression_from_another_experiment(report, stored, capsys):
    def bench(*flags):
        experiment = [
            "--prompt-tokens",
            "40",
            "10",
            "--depth",
            "20",
            "--max-new-tokens",
            "8",
            "--repeats",
            "1",
        ]
        status = main(["bench", "scripted", *experiment, "--baseline", str(stored(report)), *flags])
        return status, *capsys.readouterr()

    report["peak_memory_bytes"] *= 2
    report["experiment"]["threads"] = threads = torch.get_num_threads()
    assert bench("--threads", str(threads))[0] == 0
    report["decode"][1]["tokens_per_s"] *= 1.25
    status, out, err = bench()
    assert status == 1
    assert "Decode at depth 20, tokens/s" in out
    assert "decode at depth 20 went from 113.6 to 90.9 (-20.0%" in err
    assert bench("--tolerance", "0.21")[0] == 0
    status, out, err = bench("--max-new-tokens", "9")
    assert (status, out) == (2, "")
    assert "new_tokens is 8 there and 9 here" in err


def test_more_memory_is_a_regression_and_more_speed_is_not(report, stored):
    baseline = Baseline(stored(report))
    report["prefill"][0]["tokens_per_s"] *= 2
    report["peak_memory_bytes"] *= 2
    (line,) = baseline.regressions(report)
    assert "peak memory" in line


def test_a_baseline_from_other_hardware_gets_a_notice(report, stored, caplog):
    assert Baseline(stored(report | {"hardware": {"cpu": "another"}})).regressions(report) == []
    assert "other hardware" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_that_powershell_saved_is_read(report, tmp_path, encoding):
    (tmp_path / "saved.json").write_text(json.dumps(report, indent=2), encoding, newline="\r\n")
    assert Baseline(tmp_path / "saved.json", 0).regressions(report) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"format_version": None}, "not a bench report"),
        ({"decode": 3}, "not a bench report"),
        ({"decode": []}, "no figure"),
        ({"peak_memory_bytes": float("nan")}, "positive number"),
        ({"peak_memory_bytes": "1"}, "positive number"),
    ],
)
def test_a_damaged_baseline_never_passes(report, stored, change, message):
    with pytest.raises(api.TorchchatError, match=message):
        Baseline(stored(report | change)).regressions(report)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prompt-tokens 64", "65 tokens, and this one holds 64"),
        ("--depth 60 --max-new-tokens 4", "65 tokens, and this one holds 64"),
        ("--depth -1", "0 or more"),
        ("--max-new-tokens 1", "at least 2"),
        ("--tolerance 0.1", "needs --baseline"),
        ("--baseline absent.json --tolerance 5", "0.05 is 5%"),
        ("--baseline absent.json", "absent.json"),
        ("--compare --dso-path a.so", "takes no --dso-path"),
        ("--compare --baseline a.json", "takes no --baseline"),
    ],
)
def test_an_impossible_experiment_is_refused(scripted, capsys, flags, message):
    assert main(["bench", "scripted", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_compare_runs_one_experiment_in_four_processes(report, monkeypatch, capsys):
    children = []

    def child(command, env, **_):
        args = parse_arguments(command[4:])
        children.append(args)
        assert args.model is None or env["HF_TOKEN"] == "secret"
        assert "secret" not in " ".join(command)
        result = copy.deepcopy(report)
        result["experiment"]["mode"] = f"mode{len(children)}"
        if getattr(args, "dso_path", None):
            result["plain_callable_tokens_per_s"] = 7.0
        return subprocess.CompletedProcess(command, 0, json.dumps(result))

    monkeypatch.setattr(subprocess, "run", child)
    flags = ["--depth", "0", "5", "--quantize", "desktop", "--max-seq-length", "32", "--hf-token", "secret"]
    assert main(["bench", "smollm2", "--compare", *flags]) == 0
    eager, compiled, static_export, static, dynamic_export, dynamic = children
    assert (eager.compile, compiled.compile) == (False, True)
    assert (static_export.dynamic_shapes, dynamic_export.dynamic_shapes) == (False, True)
    assert (static.dso_path, dynamic.dso_path) == (
        static_export.output_dso_path,
        dynamic_export.output_dso_path,
    )
    assert not Path(static.dso_path).parent.exists()
    assert all(args.depth == [0, 5] for args in (eager, compiled, static, dynamic))
    for args in eager, compiled, static_export, dynamic_export:
        assert (args.model, args.quantize, args.max_seq_length) == ("smollm2", "desktop", 32)
    rows = [line.split()[-4:] for line in capsys.readouterr().out.splitlines()]
    assert ["mode1", "mode2", "mode4", "mode6"] in rows
    assert ["-", "-", "7.0", "7.0"] in rows


def test_speculation_is_off_unless_asked_for(tiny_artifact, capsys, monkeypatch):
    monkeypatch.setattr(measure, "read_bandwidth", lambda _: BANDWIDTH)
    for flags, expected in ([], None), (["--speculate", "auto"], "auto, up to 7 tokens"):
        assert main(["bench", str(tiny_artifact), "--repeats", "1", "--json", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["experiment"]["speculation"] == expected
