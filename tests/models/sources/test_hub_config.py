import json

import pytest
from transformers import LlamaConfig

from torchchat.models.config import Llama3RopeScaling, ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.records import read_record
from torchchat.models.sources.hub_config import read_config, translate_config

SIZES = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_key_value_heads": 2, "head_dim": 32, "attention_bias": True, "tie_word_embeddings": True},
        {"mlp_bias": True, "rope_theta": 100000, "rope_scaling": None, "rms_norm_eps": 1e-5},
        {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE},
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 5e5}},
    ],
)
def test_settings_and_defaults_are_read_as_transformers_reads_them(tmp_path, settings):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | settings))
    ours, theirs = read_config(tmp_path / "config.json"), LlamaConfig.from_pretrained(tmp_path)
    scaled = theirs.rope_parameters["rope_type"] == "llama3"
    assert ours == ModelConfig(
        vocab_size=theirs.vocab_size,
        width=theirs.hidden_size,
        mlp_width=theirs.intermediate_size,
        layers=theirs.num_hidden_layers,
        heads=theirs.num_attention_heads,
        kv_heads=theirs.num_key_value_heads,
        head_dim=theirs.head_dim,
        context_length=theirs.max_position_embeddings,
        norm_eps=theirs.rms_norm_eps,
        rope_base=theirs.rope_parameters["rope_theta"],
        rope_scaling=Llama3RopeScaling(32.0, 1.0, 4.0, 16) if scaled else None,
        tied_head=theirs.tie_word_embeddings,
        qkv_bias=theirs.attention_bias,
        attention_output_bias=theirs.attention_bias,
        mlp_bias=theirs.mlp_bias,
    )
    assert translate_config(json.loads(theirs.to_json_string())) == ours
    assert read_record(ModelConfig, json.loads(json.dumps(ours.to_json()))) == ours


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mixtral"}, "mixtral.*Supported: llama, mistral, .*gemma3"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.75}, "partial_rotary_factor = 0.75"),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "gemma3", "text_config": {"hidden_activation": "relu"}}, "hidden_activation"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, "layer_types"),
        ({"model_type": "qwen3", "layer_types": ["sliding_attention"] * 2}, "need a sliding_window"),
        ({"logits_scaling": 8}, "logits_scaling"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor must be a list of 8"),
        ({"model_type": None}, "no model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config.*hqq"),
        ({"sliding_window": 32}, "sliding_window"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic.*linear, llama3, yarn, longrope"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor is missing"),
        ({"rope_scaling": LLAMA3_ROPE | {"high_freq_factor": 1}}, "greater than"),
        ({"num_key_value_heads": 4}, "multiple"),
        ({"head_dim": 15}, "even"),
        ({"hidden_size": None}, "hidden_size is missing"),
    ],
)
def test_what_the_decoder_does_not_implement_is_refused_by_name(settings, message):
    with pytest.raises(TorchchatError, match=message):
        translate_config(SIZES | {"num_key_value_heads": 2} | settings)


@pytest.mark.parametrize("value", ["7", -1, [1], float("nan"), 10**400], ids=lambda value: str(value)[:4])
def test_a_bad_value_is_refused_by_name(value):
    for key in [*list(SIZES)[1:], "head_dim", "rms_norm_eps", "rope_theta", "rope_scaling", "mlp_bias"]:
        with pytest.raises(TorchchatError, match=key):
            translate_config(SIZES | {key: value})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_as_the_clean_one(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(SIZES, indent=2), encoding, newline="\r\n")
    assert read_config(tmp_path / "config.json") == translate_config(SIZES)


@pytest.mark.parametrize("content", [b"", b"[]", b'{"a": ', b"\xff\xff\xff"])
def test_a_broken_file_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(TorchchatError, match=r"config\.json"):
        read_config(tmp_path / "config.json")


def test_a_stored_config_with_an_unknown_field_is_refused():
    with pytest.raises(TypeError, match="experts"):
        read_record(ModelConfig, translate_config(SIZES).to_json() | {"experts": 4})
