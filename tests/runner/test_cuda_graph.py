"""Chained kernels overlap only inside a graph, so only there could they race."""

import json

import pytest
import torch

from tests.references import logits_in_pieces, relative_error, some_tokens
from torchchat.models.sampling.row import Row
from torchchat.models.sampling.settings import Sampling
from torchchat.runner.api import load

LLAMA3 = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 3,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 128,
}
INT4 = json.dumps({"linear:int4": {}})


@pytest.fixture(
    scope="module",
    params=[("llama", INT4), ("qwen3", None), ("llama", json.dumps({"linear:fp8": {}}))],
    ids=["int4", "bf16", "fp8"],
)
def options(request, tmp_path_factory):
    family, recipe = request.param
    (config := tmp_path_factory.mktemp("model") / "config.json").write_text(
        json.dumps(LLAMA3 | {"model_type": family})
    )
    return {"params_path": config, "random_weights": True, "device": "cuda", "quantize": recipe}


@pytest.mark.gpu
def test_the_graph_draws_what_separate_launches_give(options, exported):
    model = load(exported(None, **options, dynamic_shapes=True))
    for length in range(1, 9):
        tokens = some_tokens(length)
        tokens += model.generate(tokens, temperature=0).token_ids
        ends = range(length, len(tokens))
        logits = logits_in_pieces(model.engine.backend, tokens, ends)
        assert logits.argmax(-1).tolist() == tokens[length:]

    exact, twin = (
        logits_in_pieces(load(**options, dtype=dtype).engine.backend, tokens, ends)
        for dtype in ("fp32", "bf16")
    )
    assert relative_error(logits, exact) < 1.2 * relative_error(twin, exact)


@pytest.mark.gpu
@pytest.mark.parametrize(("sequences", "each"), [(1, 3), (1, 8), (3, 4), (15, 1), (31, 1)])
def test_a_graph_of_many_rows_gives_what_separate_launches_and_the_twin_do(
    options, exported, sequences, each
):
    models = [load(exported(None, **options, dynamic_shapes=True))]
    models += [load(**options, dtype=dtype) for dtype in ("fp32", "bf16")]
    backends = ours, _, _ = [model.engine.backend for model in models]
    tokens = some_tokens(100)
    for backend in backends:
        backend.reserve(sequences)
        for slot in range(sequences):
            backend.read(tokens[: 2 + slot], 0, slot)
    places = [(2 + slot + index, slot) for slot in range(sequences) for index in range(each)]
    rows = [Row(tokens[position], position, slot, Sampling(temperature=0)) for position, slot in places]
    logits, exact, twin = (backend.step(rows) for backend in backends)
    assert relative_error(logits, exact) < 1.2 * relative_error(twin, exact)
    for _ in range(20):
        step = ours.drawer.start(rows, draw_at_once=True)
        assert [step.token(index) for index in range(len(rows))] == logits.argmax(-1).tolist()
        assert torch.equal(step.logits[: len(rows)], logits)
