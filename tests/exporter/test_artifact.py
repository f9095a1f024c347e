"""The artifact's promises, and the faults that it must refuse before any native code loads."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import namedtuple
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import torch

from tests.references import logits_in_pieces, relative_error, some_tokens, transformers_logits
from tests.tiny_models import save_tiny_llama, save_tiny_model
from torchchat.exporter import pool
from torchchat.models.artifact.container import open_artifact
from torchchat.models.artifact.target import device_for
from torchchat.models.errors import TorchchatError
from torchchat.models.machine import devices
from torchchat.runner.api import export, load
from torchchat.runner.backends.aoti import dso

LAUNCHER = Path(__file__).parents[2] / "torchchat.py"
TOKENS = some_tokens(64)
STOCK_PYTORCH = """
import json, sys, torch, torch._export, torch._inductor
path, device, pieces = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
packaged = path.endswith(".pt2")
model = torch._inductor.aoti_load_package(path) if packaged else torch._export.aot_load(path, device)
tensor = lambda values: torch.tensor(values, dtype=torch.int32, device=device)
logits = [model(tensor([ids]), tensor(range(start, start + len(ids)))).cpu() for start, ids in pieces]
assert not any(name.startswith("torchchat") for name in sys.modules)
torch.save(logits, "logits.pt")
"""


def command(*words):
    return [sys.executable, str(LAUNCHER), *map(str, words)]


def generated_ids(artifact, flag, **environment):
    flags = [flag, artifact, "--seed", 1, "--max-new-tokens", 20, "--ignore-eos", "--json"]
    done = subprocess.run(
        command("generate", *flags), env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "deprecated" not in done.stderr
    return json.loads(done.stdout)["token_ids"]


def eager_ids(folder):
    model = load(folder, device="cpu", dtype="fp32")
    return model.generate("Hello, my name is", seed=1, max_new_tokens=20, ignore_eos=True).token_ids


@pytest.mark.parametrize(("suffix", "dynamic"), [(".so", False), (".so", True), (".pt2", True)], ids=str)
def test_stock_pytorch_runs_it(exported, tiny_folder, device, suffix, dynamic, tmp_path):
    artifact = exported(tiny_folder, suffix, device=device, dtype="fp32", dynamic_shapes=dynamic)
    spans = [(0, 1), (1, 3), (3, 20), (20, 21), (0, 64)] if dynamic else [(i, i + 1) for i in range(64)]
    pieces = json.dumps([(start, TOKENS[start:end]) for start, end in spans])
    words = [sys.executable, "-I", "-c", STOCK_PYTORCH, artifact, device, pieces]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not any(word in done.stderr for word in ("outdated", "mismatch"))
    expected = transformers_logits(tiny_folder, TOKENS)
    for (start, end), logits in zip(spans, torch.load(tmp_path / "logits.pt"), strict=True):
        assert logits.shape == (1, end - start, 512)
        assert relative_error(logits[0], expected[start:end]) < 1e-5


@pytest.mark.parametrize("suffix", [".so", ".pt2"])
def test_it_runs_alone_with_no_home_and_no_compiler(exported, tiny_folder, device, suffix, tmp_path):
    copy = shutil.copy(exported(tiny_folder, suffix, device=device, dtype="fp32"), tmp_path / "another name")
    (bare := tmp_path / "bare").mkdir()
    environment = dict.fromkeys(("HOME", "PATH", "TMPDIR", "TORCHCHAT_CACHE"), str(bare))
    flag = open_artifact(Path(copy)).route.flag
    assert generated_ids(copy, flag, **environment, CXX="/nonexistent", HF_HUB_OFFLINE="1") == eager_ids(
        tiny_folder
    )
    assert not [path for path in bare.rglob("*") if ".nv" not in path.parts]


def test_other_weights_reuse_the_compiled_code_and_replace_the_file(tiny_artifact, tmp_path, monkeypatch):
    other = save_tiny_llama(tmp_path / "other", dtype=torch.bfloat16, max_shard_size="100KB")
    (tmp_path / "out").mkdir()
    path = Path(shutil.copy(tiny_artifact, tmp_path / "out" / "model.so"))
    before = load(path)
    monkeypatch.setattr(pool, "_run_workers", None)
    export(other, path, device="cpu", dtype="fp32")
    expected = transformers_logits(other, TOKENS)[-1]
    assert relative_error(load(path).engine.backend.read(TOKENS, 0)[0], expected) < 1e-5
    assert relative_error(before.engine.backend.read(TOKENS, 0)[0], expected) > 1e-3
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("suffix", [".so", ".pt2"])
def test_two_loads_of_one_file_have_their_own_caches(exported, tiny_folder, suffix):
    path = exported(tiny_folder, suffix, device="cpu", dtype="fp32")
    first, second = (load(path).engine.backend for _ in range(2))
    first.read(TOKENS[:63], 0)
    second.read(some_tokens(63), 0)
    assert relative_error(first.read(TOKENS[63:], 63)[0], transformers_logits(tiny_folder, TOKENS)[-1]) < 1e-5


def test_the_empty_cache_is_a_hole(tiny_artifact):
    status = tiny_artifact.stat()
    assert (
        status.st_blocks * 512 <= status.st_size - open_artifact(tiny_artifact).manifest.model.cache_bytes / 2
    )


def test_an_export_for_an_older_cpu_runs_here_and_not_the_reverse(tiny_artifact, tmp_path):
    host = open_artifact(tiny_artifact).manifest.target.instruction_set
    if (older := {"avx512": "avx2", "avx2": "default"}.get(host.partition("_")[0])) is None:
        pytest.skip("needs AVX2")
    environment = os.environ | {"ATEN_CPU_CAPABILITY": older}
    granite = save_tiny_model("granite", tmp_path / "granite")  # the same export tests that family's scales
    flags = ["--device", "cpu", "--dtype", "fp32", "--max-batch-size", 1, "--threads", 1]
    words = command("export", granite, *flags, "--output-dso", tmp_path / "older.so")
    subprocess.run(words, env=environment, check=True)
    ends = [3, 4, 30, 31, 64]
    actual = logits_in_pieces(load(tmp_path / "older.so").engine.backend, TOKENS, ends)
    assert relative_error(actual, transformers_logits(granite, TOKENS)[torch.tensor(ends) - 1]) < 1e-5
    refused = subprocess.run(
        command("generate", "--dso-path", tiny_artifact), env=environment, capture_output=True, text=True
    )
    assert refused.returncode == 2
    assert all(word in refused.stderr for word in (f"built for {host}", older, "torchchat export"))


@pytest.mark.parametrize(
    ("built", "asked", "words"),
    [
        ({"torch_version": "2.4.0+cpu"}, None, ["2.4.0", torch.__version__]),
        ({"machine": "riscv64"}, None, ["riscv64"]),
        ({"device_type": "cuda", "instruction_set": "sm_61"}, None, ["sm_61"]),
        ({}, "cuda", ["built for cpu", "cuda was asked", "--device cuda"]),
    ],
)
def test_another_target_is_refused_with_both_sides_and_the_command(tiny_artifact, built, asked, words):
    artifact = open_artifact(tiny_artifact)
    manifest = replace(artifact.manifest, target=replace(artifact.manifest.target, **built))
    with pytest.raises(TorchchatError) as refusal:
        device_for(replace(artifact, manifest=manifest), asked)
    assert all(
        word in str(refusal.value) for word in [*words, "torchchat export tiny", "--max-seq-length 64"]
    )


def test_the_command_to_export_again_asks_for_the_files_that_made_the_model(tiny_artifact):
    artifact = open_artifact(tiny_artifact)
    model = replace(artifact.manifest.model, file_flags=("--gguf-path", "--adapter-path"))
    with pytest.raises(
        TorchchatError, match="torchchat export --gguf-path PATH --adapter-path PATH --device cuda"
    ):
        device_for(replace(artifact, manifest=replace(artifact.manifest, model=model)), "cuda")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: b"", "is empty"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "not a .so file"),
        (lambda whole: whole[:20], "truncated"),
        (lambda whole: whole[:5000], "truncated"),
        (lambda whole: whole[:-1], "truncated"),
        (lambda whole: whole + b"\n", "bytes added"),
        (lambda whole: whole[:3000] + bytes([whole[3000] ^ 1]) + whole[3001:], "damaged"),
        (lambda whole: whole.replace(b"torchchat\0\0\0\2", b"torchchat\0\0\0\3"), "Upgrade"),
        (lambda whole: Path(numpy.random.mtrand.__file__).read_bytes(), "another program's library"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused_before_it_is_loaded(
    tiny_artifact, tmp_path, monkeypatch, damage, cause
):
    (path := tmp_path / "model.so").write_bytes(damage(tiny_artifact.read_bytes()))
    monkeypatch.setattr(dso, "StockProgram", None)
    with pytest.raises(TorchchatError, match=cause):
        load(path)


def test_too_little_memory_to_run_names_the_sizes(tiny_artifact, monkeypatch):
    monkeypatch.setattr(devices, "available_memory", lambda: 1000)
    with pytest.raises(TorchchatError, match=r"kB are needed and 1.00 kB are free.*--quantize"):
        load(tiny_artifact)


class TestExportFailsBeforeTheLongWork:
    @pytest.fixture
    def refusal(self, tiny_folder, tmp_path, monkeypatch):
        monkeypatch.setattr(pool, "_run_workers", None)
        (tmp_path / "model.so").write_text("old")

        def attempt(path=tmp_path / "model.so", max_seq_length=33):
            with pytest.raises(TorchchatError) as raised:
                export(tiny_folder, path, device="cpu", max_seq_length=max_seq_length)
            assert (tmp_path / "model.so").read_text() == "old"
            return str(raised.value)

        return attempt

    def test_no_compiler(self, refusal, monkeypatch, tmp_path):
        monkeypatch.setenv("CXX", "/nonexistent")
        assert "/nonexistent was not found. Install g++" in refusal()
        assert [path.name for path in tmp_path.iterdir()] == ["model.so"]

    def test_too_little_disk(self, refusal, monkeypatch):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(2_000_000))
        assert "MB are needed and 2.00 MB are free" in refusal()

    def test_a_cache_whose_path_torch_would_split(self, refusal, monkeypatch, tmp_path):
        monkeypatch.setenv("TORCHCHAT_CACHE", str(tmp_path / "my cache"))
        assert "has a space" in refusal()

    def test_too_little_memory(self, refusal, monkeypatch):
        monkeypatch.setattr(pool, "available_memory", lambda: 500_000_000)
        assert "GB are needed and 500.0 MB are free" in refusal()

    def test_a_folder_that_cannot_be_written(self, refusal, tmp_path):
        assert "Cannot write in" in refusal(tmp_path / "absent" / "model.so")
        assert "is a folder" in refusal(tmp_path)

    def test_a_context_past_the_models(self, refusal):
        assert "from 2 to 64" in refusal(max_seq_length=65)

    def test_another_export_of_the_same_file(self, refusal, tmp_path):
        with (tmp_path / ".model.so.partial").open("w") as other:
            fcntl.flock(other, fcntl.LOCK_EX)
            assert "Another export is writing" in refusal()


def test_killed_exports_keep_the_old_file_and_do_not_pile_up(tiny_folder, tmp_path):
    (output := tmp_path / "out").mkdir()
    (output / "model.so").write_text("old")
    scratch, seen = tmp_path / "cache" / "scratch", set()
    for _ in range(2):
        words = command("export", tiny_folder, "--device", "cpu", "--output-dso-path", output / "model.so")
        with subprocess.Popen(words, env=os.environ | {"TORCHCHAT_CACHE": str(scratch.parent)}) as process:
            while not (logs := set(scratch.glob("*/worker-0.log")) - seen):
                assert process.poll() is None
                time.sleep(0.05)
            process.send_signal(signal.SIGKILL)
        seen |= logs
    assert (output / "model.so").read_text() == "old"
    assert len(list(output.iterdir())) == 2
    assert len(list(scratch.iterdir())) == 1
