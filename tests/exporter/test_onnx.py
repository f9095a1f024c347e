"""The ONNX route, beyond the contract that tests/runner/test_backends.py holds."""

import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from tests.references import relative_error, some_tokens, transformers_logits
from tests.tiny_models import save_tiny_llama, save_tiny_model
from torchchat.exporter.onnx import writing
from torchchat.models.artifact import routes
from torchchat.models.artifact.container import open_artifact
from torchchat.models.errors import TorchchatError
from torchchat.runner.api import export, load

ROOT = Path(__file__).parents[2]
TOKENS = some_tokens(64)
FP32 = {"device": "cpu", "dtype": "fp32"}


@pytest.fixture(scope="module")
def standard(exported, tiny_folder):
    return exported(tiny_folder, suffix=".onnx", **FP32)


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """Tied and not, by that flag."""
    folder = tmp_path_factory.mktemp("one_layer")
    options = {"num_hidden_layers": 1, "vocab_size": 511}
    return [
        save_tiny_llama(folder / str(tied), tie_word_embeddings=tied, **options) for tied in (False, True)
    ]


def logits(model, tokens=TOKENS):
    """A prompt, a single token, and more tokens after those."""
    backend = model.engine.backend
    pieces = (backend.score(tokens[a:b], a) for a, b in [(0, 30), (30, 31), (31, 64)])
    return torch.cat([part for piece in pieces for part in piece])


def operators(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def check_standard(path):
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}


def test_a_standard_file_has_fixed_shapes_and_no_path_of_this_machine(standard):
    check_standard(standard)
    model = onnx.load(standard)
    ends = [*model.graph.input, *model.graph.output]
    assert all(size.dim_value for each in ends for size in each.type.tensor_type.shape.dim)
    program = open_artifact(standard).manifest.programs[0]
    assert tuple(each.name for each in ends) == program.inputs + program.outputs
    assert str(ROOT).encode() not in standard.read_bytes()


def test_the_documented_program_runs_without_torchchat(standard, tiny_folder, tmp_path):
    shutil.copy(standard, tmp_path / "model.onnx")
    program = (ROOT / "docs/onnx.md").read_text().split("```python")[1].split("```")[0]
    done = subprocess.run(
        [sys.executable, "-I", "-c", program], cwd=tmp_path, capture_output=True, check=True
    )
    tokens = json.loads(done.stdout)
    assert len(tokens) > 10
    assert transformers_logits(tiny_folder, tokens).argmax(-1).tolist()[2:-1] == tokens[3:]


def test_the_ort_target_fuses_attention_and_norms(exported, tiny_folder):
    counts = operators(exported(tiny_folder, suffix=".onnx", **FP32, onnx_target="ort", dynamic_shapes=True))
    fused = "GroupQueryAttention", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"
    assert [counts[name] for name in (*fused, "RMSNormalization")] == [2, 1, 4, 0]


@pytest.mark.parametrize(
    ("family", "target", "overrides"),
    [
        ("gemma2", "standard", {}),
        ("gemma2", "ort", {}),
        ("gemma3_text", "ort", {}),
        ("granite", "ort", {"hidden_size": 72}),  # heads of 12, which GroupQueryAttention does not take
    ],
)
def test_families_give_transformers_logits(family, target, overrides, exported, tmp_path):
    folder = save_tiny_model(family, tmp_path / family, **overrides)
    path = exported(folder, suffix=".onnx", **FP32, onnx_target=target, dynamic_shapes=True)
    assert relative_error(logits(load(path)), transformers_logits(folder, TOKENS)) < 1e-5


INT4_AND_EMBEDDING = '{"linear:int4": {"groupsize": 64}, "embedding": {"bitwidth": 4, "groupsize": 24}}'


@pytest.mark.parametrize(
    ("target", "recipe", "tied", "share"),
    [
        ("standard", "int8", True, 0.01),
        ("standard", INT4_AND_EMBEDDING, True, 0.1),
        ("ort", "int8", True, 0.01),
        ("ort", INT4_AND_EMBEDDING, False, 0.1),
    ],
)
def test_quantized_files_stay_small_and_near_their_eager_twins(
    target, recipe, tied, share, exported, one_layer
):
    """`share` bounds the runtime's own error, as a part of the error of quantizing."""
    folder, tokens = one_layer[tied], some_tokens(64, 511)
    path = exported(folder, suffix=".onnx", **FP32, onnx_target=target, quantize=recipe, dynamic_shapes=tied)
    twin = load(folder, **FP32, quantize=recipe)
    expected = logits(twin, tokens)
    quantizing = relative_error(expected, transformers_logits(folder, tokens))
    assert relative_error(logits(load(path), tokens), expected) < share * quantizing
    stored = sum(len(tensor.raw_data) for tensor in onnx.load(path).graph.initializer)
    assert stored < 1.05 * twin.description.weight_bytes
    if target == "standard":
        check_standard(path)
    else:
        assert operators(path)["MatMulNBits"] == 5


def test_an_export_for_cuda_needs_no_gpu(exported, one_layer):
    folder, tokens = one_layer[True], some_tokens(20, 511)
    path = exported(
        folder, suffix=".onnx", device="cuda", onnx_target="ort", quantize="int4", dynamic_shapes=True
    )
    with pytest.raises(TorchchatError, match="was exported for cuda, but cpu"):
        load(path, device="cpu")
    with pytest.raises(TorchchatError, match="no CUDAExecutionProvider"):
        load(path)
    from onnxruntime import InferenceSession  # after `load` has turned its telemetry off

    session = InferenceSession(path, providers=["CPUExecutionProvider"])
    feed = {each.name: np.zeros(each.shape, np.float16) for each in session.get_inputs()[2:]}
    feed |= {"tokens": np.int32([tokens]), "input_pos": np.arange(20, dtype=np.int32)}
    (expected,) = load(folder, **FP32, quantize="int4").engine.backend.score(tokens)
    assert relative_error(torch.tensor(session.run(["logits"], feed)[0][0]), expected) < 5e-3


def test_a_large_model_is_a_pair_of_files_that_is_replaced_whole(one_layer, tmp_path, monkeypatch):
    folder, tokens, path = one_layer[False], some_tokens(64, 511), tmp_path / "large.onnx"
    monkeypatch.setattr(writing, "LARGEST_FILE", 1000)
    export(folder, output_onnx_path=path)
    first = set(tmp_path.iterdir())

    def full_disk(size):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(TorchchatError, match="is unchanged"):
        patch.setattr(writing, "graph_header", full_disk)
        export(folder, output_onnx_path=path)
    assert set(tmp_path.iterdir()) == first
    export(folder, output_onnx_path=path)
    (data,) = set(tmp_path.iterdir()) - {path}
    assert data not in first
    check_standard(path)
    assert relative_error(logits(load(path), tokens), transformers_logits(folder, tokens)) < 1e-5

    (inner := tmp_path / "inner").mkdir()
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = entry.value.replace(data.name, f"../{data.name}")
    (inner / path.name).write_bytes(model.SerializeToString())
    with pytest.raises(TorchchatError, match="is missing, and holds the weights"):
        load(inner / path.name)
    shutil.copy(data, inner)
    with pytest.raises(TorchchatError, match="ONNX Runtime cannot load"):
        load(inner / path.name)
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(TorchchatError, match=r"\.data is truncated"):
        load(path)


def test_a_damaged_or_foreign_file_gets_a_plain_message(standard, tmp_path):
    whole, model, path = standard.read_bytes(), onnx.load(standard), tmp_path / "bad.onnx"
    onnx.save(model, path)  # which puts the fields in another order
    assert open_artifact(path).manifest == open_artifact(standard).manifest
    model.ClearField("metadata_props")
    at = whole.index(b"torchchat.payload") + 2000
    cases = [(whole[:size], "is truncated") for size in (1, 2, at, len(whole) - 1)]
    cases += [(model.SerializeToString(), "another program's"), (b"\x08" + b"\xff" * 99, "not an ONNX model")]
    cases += [(whole[:at] + b"0000" + whole[at + 4 :], "manifest that cannot be read")]
    for content, message in cases:
        path.write_bytes(content)
        with pytest.raises(TorchchatError, match=message):
            load(onnx_path=path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "bf16"}, "Use --dtype float32"),
        ({"dtype": "fp16"}, "Use --dtype float32"),
        ({"quantize": "cuda"}, "Use --dtype float16"),
        ({"device": "cuda", "quantize": {"linear:fp8": {}}}, "Use linear:int8"),
        ({"device": "cuda", "quantize": "mobile"}, "Use linear:int4"),
        ({"max_batch_size": 4}, "Leave --max-batch-size out"),
        ({"onnx_target": "trt"}, "standard or ort"),
    ],
)
def test_what_cannot_be_served_is_refused_before_the_model_is_sought(options, message, tmp_path):
    with pytest.raises(TorchchatError, match=message):
        export(tmp_path / "absent", output_onnx_path=tmp_path / "model.onnx", **options)


def test_a_missing_extra_is_named(standard, tmp_path, monkeypatch):
    monkeypatch.setattr(routes, "find_spec", lambda name: None)
    with pytest.raises(TorchchatError, match=r"install '\.\[onnx\]"):
        export(tmp_path / "absent", output_onnx_path=tmp_path / "model.onnx")
    with pytest.raises(TorchchatError, match=r"install '\.\[onnx\]"):
        load(standard)


def test_inspect_needs_neither_torch_nor_the_extra(standard):
    command = [sys.executable, "-X", "importtime", ROOT / "torchchat.py", "inspect", standard]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "cpu (standard, any)" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "json" in imported and not imported & {"torch", "onnx", "onnxruntime"}


def test_the_runtime_takes_the_threads_that_were_asked_for(standard):
    before = torch.get_num_threads()
    try:
        assert (
            load(standard, threads=3).engine.backend.session.get_session_options().intra_op_num_threads == 3
        )
    finally:
        torch.set_num_threads(before)
