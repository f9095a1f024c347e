"""What earlier releases stored still opens. The files in stored/ were written by them: never edit one."""

import json
from pathlib import Path

import pytest
import torch

from tests.references import logits_in_pieces, relative_error, some_tokens, transformers_logits
from torchchat.exporter import dso
from torchchat.models.artifact import library
from torchchat.models.artifact.container import open_artifact
from torchchat.models.artifact.manifest import Manifest
from torchchat.models.errors import TorchchatError
from torchchat.models.sampling.row import Row
from torchchat.runner.api import export, load
from torchchat.runner.bench.baseline import Baseline
from torchchat.runner.bench.experiment import plan_experiment

STORED = Path(__file__).with_name("stored")


def test_the_programs_of_a_version_1_artifact_run(device, tiny_folder, tmp_path, monkeypatch):
    """Native code belongs to one torch, so the stored manifest's programs are compiled again."""
    stored = Manifest.from_json(json.loads((STORED / f"manifest-1-{device}.json").read_text()))
    with monkeypatch.context() as patch:
        patch.setattr(dso, "list_programs", lambda *_: stored.programs)
        patch.setattr(library, "FORMAT_VERSION", 1)
        written = export(tiny_folder, tmp_path / "old.so", device=device, dtype="fp32")
    assert (written.model, written.text) == (stored.model, stored.text)

    model, tokens, ends = load(tmp_path / "old.so"), some_tokens(64), [3, 4, 30, 64]
    backend, expected = model.engine.backend, transformers_logits(tiny_folder, tokens)
    assert relative_error(logits_in_pieces(backend, tokens, ends), expected[torch.tensor(ends) - 1]) < 1e-5
    assert relative_error(torch.cat(list(backend.score(tokens))), expected) < 1e-5
    assert model.engine.reserve() == 1
    eager = load(tiny_folder, device="cpu", dtype="fp32")
    assert model.generate("Once", seed=1).token_ids == eager.generate("Once", seed=1).token_ids
    with pytest.raises(TorchchatError, match="Export it again"):
        load(tmp_path / "old.so", speculate="lookup")


def test_the_programs_of_a_version_2_artifact_run(tiny_folder, tiny_artifact, tmp_path, monkeypatch):
    """`tiny_artifact` has compiled them. Their head takes four rows, so a step of eight calls it twice."""
    stored = Manifest.from_json(json.loads((STORED / "manifest-2-cpu.json").read_text()))
    assert set(stored.programs) <= set(open_artifact(tiny_artifact).manifest.programs)
    monkeypatch.setattr(dso, "list_programs", lambda *_: stored.programs)
    written = export(tiny_folder, tmp_path / "old.so", device="cpu", dtype="fp32")
    assert (written.model, written.text) == (stored.model, stored.text)

    tokens = some_tokens(8)
    rows = [Row(token, position) for position, token in enumerate(tokens)]
    actual = load(tmp_path / "old.so").engine.backend.step(rows)
    assert relative_error(actual, transformers_logits(tiny_folder, tokens)) < 1e-5


def test_a_version_1_bench_report_is_a_baseline_for_the_same_flags(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    recipe = {"linear:int4": {}, "embedding": {"bitwidth": 8}}
    model = load("smollm2", device="cpu", random_weights=True, quantize=recipe, max_seq_length=16)
    baseline, report = Baseline(STORED / "report-1.json"), json.loads((STORED / "report-1.json").read_text())
    baseline.require_same(plan_experiment(model, [2], [], 2))
    assert baseline.regressions(report) == []
    report["decode"][0]["tokens_per_s"] /= 2
    assert len(baseline.regressions(report)) == 1
