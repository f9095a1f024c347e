"""The ExecuTorch route. tests/runner/test_backends.py holds its back end to the contract."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.checkpoint_files import save_gguf
from tests.references import logits_in_pieces, relative_error, some_tokens, transformers_logits
from tests.tiny_models import save_tiny_llama, save_tiny_model
from torchchat.models.artifact import pte_runtime, routes
from torchchat.models.artifact.container import open_artifact
from torchchat.models.artifact.pte_file import EXTENDED_HEADER
from torchchat.models.errors import TorchchatError
from torchchat.runner.api import export, load

pytest.importorskip("executorch")

ROOT = Path(__file__).parents[2]
TOKENS = some_tokens(64)
ENDS = [3, 4, 30, 31, 33, 62, 63, 64]


@pytest.fixture(scope="module")
def static(exported, tiny_folder):
    return exported(tiny_folder, suffix=".pte", device="cpu", dtype="fp32")


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    """Tied. Groups of 256 divide neither width, and blocks of 32 do not divide the MLP's."""
    folder = tmp_path_factory.mktemp("model") / "wide"
    return save_tiny_llama(
        folder, hidden_size=576, intermediate_size=300, attention_bias=True, tie_word_embeddings=True
    )


@pytest.fixture(scope="module")
def mobile(exported, wide_folder):
    return exported(wide_folder, suffix=".pte", quantize="mobile")


def scores(model):
    return torch.cat(list(model.engine.backend.score(TOKENS)))


@pytest.mark.parametrize(
    ("family", "dynamic"), [("gemma2", False), ("gemma3_text", True), ("granite", False)]
)
def test_a_family_gives_transformers_logits_past_its_window(family, dynamic, exported, tmp_path):
    folder = save_tiny_model(family, tmp_path / family)
    backend = load(exported(folder, suffix=".pte", dynamic_shapes=dynamic)).engine.backend
    expected = transformers_logits(folder, TOKENS)[torch.tensor(ENDS) - 1]
    assert relative_error(logits_in_pieces(backend, TOKENS, ENDS), expected) < 1e-5


def test_weights_with_a_scale_for_each_row_are_exactly_the_twins(tmp_path):
    folder = save_tiny_model("granite", tmp_path / "granite")  # with every bias
    recipe = {
        "embedding": {"bitwidth": 4},
        "linear:int8": {},
        "rules": [{"match": "blocks.*.down", "linear:int8": {"bitwidth": 4}}],
    }
    export(folder, output_pte_path=tmp_path / "m.pte", quantize=recipe)
    twin = load(folder, device="cpu", dtype="fp32", quantize=recipe)
    assert relative_error(scores(load(tmp_path / "m.pte")), scores(twin)) < 1e-5


@pytest.mark.parametrize("recipe", ["mobile", '{"linear:a8w8": {}}'])
def test_int8_activations_lose_no_more_than_the_twins(recipe, exported, wide_folder):
    exact = transformers_logits(wide_folder, TOKENS).log_softmax(-1)
    ours = scores(load(exported(wide_folder, suffix=".pte", quantize=recipe)))
    twins = scores(load(wide_folder, device="cpu", dtype="fp32", quantize=recipe))
    kl, twins_kl = ((exact.exp() * (exact - each.log_softmax(-1))).sum() for each in (ours, twins))
    assert kl < 1.2 * twins_kl
    assert relative_error(ours, twins) < 0.05  # other 4-bit values would differ by 0.2


def test_every_product_is_delegated_and_no_cache_is_copied(mobile):
    from executorch.exir._serialize._program import deserialize_pte_binary

    plans = {plan.name: plan for plan in deserialize_pte_binary(mobile.read_bytes()).program.execution_plan}
    for plan in plans["forward"], plans["prefill"]:
        assert [each.id for each in plan.delegates] == ["XnnpackBackend"] * (2 * 4 + 1)
        names = {operator.name for operator in plan.operators}
        assert {name for name in names if not name.startswith(("aten::", "executorch_prim::"))} == {
            "llama::update_cache",
            "llama::custom_sdpa",
        }
        assert not names & {"aten::linear", "aten::mm", "aten::addmm", "aten::bmm", "aten::copy_"}


def test_the_file_holds_each_weight_once_as_its_summary_says(mobile):
    artifact = open_artifact(mobile)
    artifact.file.close()
    model, segments_size = artifact.manifest.model, EXTENDED_HEADER.unpack_from(mobile.read_bytes(), 8)[-1]
    head, layers, _ = model.stored
    assert 0 <= segments_size - model.weight_bytes < head.stored_bytes / 10
    assert layers.stored_bytes < layers.unquantized_bytes / 7


STOCK = """
import sys, torch
from executorch.extension.llm.custom_ops import custom_ops
from executorch.runtime import Runtime

program = Runtime.get().load_program(sys.argv[1])
forward, prefill = program.load_method("forward"), program.load_method("prefill")
tokens = torch.tensor([list(map(int, sys.argv[3:]))])
logits = prefill.execute([tokens[:, :16], torch.tensor([0])])
logits += forward.execute([tokens[:, 16:], torch.tensor([16])])
torch.save(torch.cat(logits, dim=1), sys.argv[2])
"""


def test_stock_executorch_runs_it(static, tiny_folder, tmp_path):
    command = [sys.executable, "-c", STOCK, static, tmp_path / "logits", *map(str, TOKENS[:17])]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    assert (
        relative_error(torch.load(tmp_path / "logits")[0], transformers_logits(tiny_folder, TOKENS[:17]))
        < 1e-5
    )


RUNNING = """
import sys
from torchchat.runner.cli.main import main
main(["inspect", sys.argv[1]])
assert "torch" not in sys.modules
from torchchat.models.artifact.pte_runtime import bindings
main(["generate", "--pte-path", sys.argv[1], "--max-new-tokens", "2", "--threads", "3", "--json"])
assert not [name for name in sys.modules if name.startswith(("torchchat.exporter", "executorch.exir"))]
assert bindings()._threadpool_get_thread_count() == 3
"""


def test_running_it_is_light_quiet_and_on_the_threads_asked_for(static):
    result = subprocess.run([sys.executable, "-c", RUNNING, static], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(json.loads(result.stdout.splitlines()[-1])["token_ids"]) == 2
    assert ".cpp" not in result.stdout + result.stderr


def test_threads_cannot_change_under_a_loaded_program(static):
    model, threads = load(static), torch.get_num_threads()
    try:
        with pytest.raises(TorchchatError, match=f"Give threads={threads}"):
            load(static, threads=threads + 1)
    finally:
        torch.set_num_threads(threads)
    assert scores(model).isfinite().all()


def test_a_prefix_copied_over_the_running_slot_is_seen(static, tiny_folder):
    backend = load(static).engine.backend
    backend.reserve(2)
    backend.read(TOKENS[:20], 0, 0)
    backend.read(some_tokens(30), 0, 1)
    backend.copy_prefix(0, 1, 20)
    assert (
        relative_error(backend.read(TOKENS[20:21], 20, 1)[0], transformers_logits(tiny_folder, TOKENS)[20])
        < 1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "bf16"}, "--dtype fp32"),
        ({"device": "cuda"}, "--device cpu"),
        ({"max_batch_size": 2}, "one sequence a call"),
        ({"quantize": {"linear:int4": {}}}, "cannot hold linear:int4. Use --quantize mobile"),
        ({"quantize": {"linear:fp8": {}}}, "cannot hold linear:fp8"),
        ({"quantize": {"linear:int8": {"groupsize": 32}}}, "in groups of 32"),
        ({"quantize": {"linear:a8w4dq": {"groupsize": 8}}}, "in groups of 8"),
        ({"quantize": {"rules": [{"match": "head", "linear:int4": {}}]}}, "cannot hold linear:int4"),
        ({"quantize": {"linear:a8w4dq": {}, "budget": {"bits": 5}}}, "budget"),
    ],
    ids=str,
)
def test_what_it_cannot_serve_is_refused_before_the_model_is_sought(options, message, tmp_path):
    with pytest.raises(TorchchatError, match=message):
        export(tmp_path / "absent", output_pte_path=tmp_path / "m.pte", **options)


def test_a_4_bit_checkpoint_needs_a_recipe(tiny_folder, tmp_path):
    path = save_gguf(tiny_folder, tmp_path / "tiny.gguf", lambda name: "Q4_0", {"llama.vocab_size": 512})
    with pytest.raises(TorchchatError, match=r"own 4-bit values.*--quantize mobile"):
        export(None, gguf_path=path, output_pte_path=tmp_path / "m.pte")


def test_a_tied_embedding_must_suit_the_head(wide_folder, tmp_path):
    with pytest.raises(TorchchatError, match="tied to an embedding in groups of 32"):
        export(wide_folder, output_pte_path=tmp_path / "m.pte", quantize={"embedding": {"groupsize": 32}})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (torch, "__version__", "2.11.0+cpu", "torch>=2.13"),
        (routes, "find_spec", lambda _: None, r"install '\.\[executorch\]"),
        (pte_runtime.metadata, "version", lambda _: "1.3.0", "executorch==1.4.1"),
    ],
    ids=["torch", "missing", "release"],
)
def test_an_unfit_installation_is_told_what_to_install(owner, name, value, message, static, monkeypatch):
    monkeypatch.setattr(owner, name, value)
    for attempt in lambda: load(static), lambda: export("absent", output_pte_path="m.pte"):
        with pytest.raises(TorchchatError, match=message):
            attempt()


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


def segments_end(data):
    return sum(EXTENDED_HEADER.unpack_from(data, 8)[-2:])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:20], "truncated"),
        (lambda data: data[: len(data) // 2], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data + b"x", "bytes added"),
        (lambda data: data[: segments_end(data)], "another program's"),
        (lambda data: flipped(data, 1000), "checksum"),
        (lambda data: flipped(data, len(data) - 100), "checksum"),
    ],
)
def test_a_spoilt_file_gets_a_plain_message(spoil, message, static, tmp_path):
    (tmp_path / "m.pte").write_bytes(spoil(static.read_bytes()))
    with pytest.raises(TorchchatError, match=message):
        load(tmp_path / "m.pte")


@pytest.mark.parametrize("flags", [{"speculate": "lookup"}, {"speculate_k": 2}], ids=str)
def test_drafts_are_refused_since_rows_take_turns(static, flags):
    assert load(static).engine.speculator is None
    with pytest.raises(TorchchatError, match="one token at a time"):
        load(static, **flags)


def test_a_gpu_is_refused_when_running(static):
    with pytest.raises(TorchchatError, match="--device cpu"):
        load(static, device="cuda")
