"""Every family and type of RoPE, against the logits of transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.references import some_tokens, transformers_logits
from tests.tiny_models import FAMILIES, save_tiny_model
from torchchat.models.config import ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.records import read_record
from torchchat.models.sources import families
from torchchat.runner.api import load

TOKENS = some_tokens(64)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LONGROPE = FAMILIES["phi3"]["rope_parameters"] | {"original_max_position_embeddings": 16}


def open_backend(folder, context_length=64):
    return load(folder, device="cpu", dtype="fp32", max_seq_length=context_length).engine.backend


@torch.no_grad()
def assert_logits_match(folder, context_length=64):
    """Over the whole context, in one pass and then a token at a time."""
    backend = open_backend(folder, context_length)
    tokens = TOKENS[: backend.description.context_length]
    expected = transformers_logits(folder, tokens)

    whole = torch.cat(list(backend.score(tokens)))
    stepped = torch.cat([backend.read([token], position) for position, token in enumerate(tokens)])
    torch.testing.assert_close(whole, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(stepped, expected, rtol=0, atol=1e-4)
    config = backend.description.config
    assert read_record(ModelConfig, json.loads(json.dumps(config.to_json()))) == config
    return backend.description


def edit_config(folder, drop, **settings):
    stored = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in stored.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept | settings))


def test_every_family_has_a_tiny_model():
    assert set(FAMILIES) == {*families.FAMILIES, *families.MULTIMODAL}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_logits_of_transformers(tmp_path, family):
    assert_logits_match(save_tiny_model(family, tmp_path))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": None, "head_dim": 32}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0}),
        ("phi3", {"rope_parameters": None, "sliding_window": 64}),
        ("gemma2", {"attn_logit_softcapping": None, "attention_bias": True, "tie_word_embeddings": False}),
        ("gemma3_text", {"final_logit_softcapping": 3.0, "sliding_window": 64}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 9, "no_rope_layers": [0, 1]}),
    ],
)
def test_a_familys_other_settings_are_honoured(tmp_path, family, settings):
    assert_logits_match(save_tiny_model(family, tmp_path, **settings))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        YARN,
        YARN | {"attention_factor": 1.5},
        YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
        YARN | {"beta_fast": 2.0, "beta_slow": 0.1},
        YARN | {"beta_fast": 2.0, "beta_slow": 0.1, "truncate": False},
        LONGROPE | {"factor": 2.0},
        LONGROPE | {"factor": 4.0, "attention_factor": 1.3},
    ],
    ids=lambda rope: "-".join([rope["rope_type"], *list(rope)[3:]]),
)
def test_scaled_rope_holds_beyond_the_original_context(tmp_path, rope):
    assert_logits_match(save_tiny_model("llama", tmp_path, rope_parameters=rope))


def test_longrope_defaults_to_the_original_context_and_its_short_factors(tmp_path):
    assert assert_logits_match(save_tiny_model("phi3", tmp_path), None).context_length == 16


def test_yarn_added_by_a_user_lengthens_the_context(tmp_path):
    save_tiny_model("qwen2", tmp_path, rope_parameters=None, max_position_embeddings=16, sliding_window=8)
    edit_config(tmp_path, ["rope_parameters"], rope_scaling=YARN)
    assert assert_logits_match(tmp_path, None).context_length == 64


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"rope_theta": 1e6}),
        ("gemma2", {}),
        ("gemma3_text", {"sliding_window_pattern": 3}),
        ("gemma3_text", {"sliding_window_pattern": 2, "rope_theta": 500, "rope_local_base_freq": 50}),
        ("gemma3_text", {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8}}),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1] * 8, "long_factor": [3] * 8}}),
        ("smollm3", {}),
    ],
)
def test_a_config_in_the_style_of_transformers_4_means_the_same(tmp_path, family, settings):
    save_tiny_model(family, tmp_path)
    edit_config(tmp_path, ["rope_parameters", "layer_types", "no_rope_layers"], **settings)
    assert_logits_match(tmp_path)


def test_a_multimodal_checkpoint_is_read_under_either_prefix(tmp_path):
    file = save_tiny_model("gemma3", tmp_path) / "model.safetensors"
    expected = open_backend(tmp_path).read(TOKENS, 0)
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    assert "language_model.model.norm.weight" in tensors
    file.unlink()
    save_file({f"model.{n.replace('_model.model.', '_model.')}": t for n, t in tensors.items()}, file)
    assert torch.equal(open_backend(tmp_path).read(TOKENS, 0), expected)


def test_a_fused_matrix_with_rows_to_spare_is_refused(tmp_path):
    edit_config(save_tiny_model("phi3", tmp_path), [], num_key_value_heads=1)
    with pytest.raises(TorchchatError, match="shape"):
        open_backend(tmp_path)
