"""Each stored format, exported, against the eager model with the same stored values."""

import itertools
import json

import pytest
import torch

from tests.checkpoint_files import save_gguf
from tests.references import logits_in_pieces, relative_error, some_tokens
from tests.tiny_models import save_tiny_model
from torchchat.models.artifact.container import open_artifact
from torchchat.runner.api import load

TOKENS = some_tokens(300)
ENDS = [7, 8, 290, 293, 295, 296]
CASES = {
    "int8-rows-bf16": ({"linear:int8": {}, "embedding": {"bitwidth": 4, "groupsize": 32}}, "bf16", False, 4),
    "int4-256-fp16-tied": ({"linear:int4": {"groupsize": 256}}, "fp16", True, 2),
    "int4-32-and-int8-8-fp32": (
        {
            "linear:int4": {"groupsize": 32, "node_type": "!output"},
            "linear:int8": {"groupsize": 8, "node_type": "output"},
            "embedding": {"bitwidth": 8, "groupsize": 8},
            "rules": [{"match": "blocks.1.down", "linear:int8": {}}],  # so that the layers differ
        },
        "fp32",
        False,
        1,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_artifact_agrees_with_its_twin_on_an_odd_width_with_biases(case, device, exported, tmp_path):
    recipe, dtype, tied, batch = CASES[case]
    sizes = {"hidden_size": 288, "intermediate_size": 200, "max_position_embeddings": 300}
    folder = save_tiny_model("llama", tmp_path / "odd", tie_word_embeddings=tied, **sizes)
    options = {"device": device, "quantize": json.dumps(recipe)}
    artifact = exported(folder, **options, dtype=dtype, max_batch_size=batch)

    def logits(model):
        return logits_in_pieces(model.engine.backend, TOKENS, ENDS)

    exact = logits(load(folder, **options, dtype="fp32"))
    twins_rounding = relative_error(logits(load(folder, **options, dtype=dtype)), exact)
    assert relative_error(logits(load(artifact)), exact) < max(1.2 * twins_rounding, 1e-4)

    stored = open_artifact(artifact).manifest.model.stored
    assert {group.role for group in stored} == {"layer", "head", "other"} | (set() if tied else {"embedding"})
    assert all(
        group.stored_bytes < 0.7 * group.unquantized_bytes for group in stored if group.role != "other"
    )


def test_int8_activations_agree_with_their_twin(exported, tiny_folder):
    recipe = {"linear:a8w4dq": {"node_type": "!output"}, "linear:a8w8": {"node_type": "output"}}
    options = {"device": "cpu", "quantize": json.dumps(recipe)}
    artifact = load(exported(tiny_folder, **options, dtype="bf16", max_batch_size=1))
    actual, twin, exact = (
        logits_in_pieces(model.engine.backend, TOKENS, [20, 21, 24, 25, 50])
        for model in (artifact, *(load(tiny_folder, **options, dtype=dtype) for dtype in ("bf16", "fp32")))
    )
    assert relative_error(actual, exact) < 1.2 * relative_error(twin, exact)


def test_a_dynamic_artifact_of_a_q4_0_gguf_agrees_at_every_length(exported, tiny_folder, tmp_path):
    """Its stock program holds the kernels for one token and for many, and chooses between them."""
    path, options = save_gguf(tiny_folder, tmp_path / "tiny.gguf", lambda name: "Q4_0"), {"device": "cpu"}
    artifact = exported(path, **options, dtype="bf16", dynamic_shapes=True, max_batch_size=1)
    stock = load(artifact).engine.backend.stock
    tokens, ends = some_tokens(30), [1, 3, 8, 25, 26, 30]
    ids, positions = torch.tensor([tokens], dtype=torch.int32), torch.arange(30, dtype=torch.int32)
    pieces = [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
    actual = torch.stack([stock.run([ids[:, piece], positions[piece]])[0][0, -1] for piece in pieces])
    exact, twin = (
        logits_in_pieces(load(path, **options, dtype=dtype).engine.backend, tokens, ends)
        for dtype in ("fp32", "bf16")
    )
    assert relative_error(actual, exact) < 1.2 * relative_error(twin, exact)
