"""Chained kernels overlap only inside a graph, so only there could they race."""

import json

import pytest

from tests.references import logits_in_pieces, relative_error, some_tokens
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


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"quantize": INT4}), ("qwen3", {})],  # Qwen 3 puts Inductor's kernels between ours
    ids=["int4", "bf16"],
)
def test_the_graph_draws_what_separate_launches_give(family, options, exported, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(LLAMA3 | {"model_type": family}))
    options |= {"params_path": config, "random_weights": True, "device": "cuda"}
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
