import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.tiny_models import save_tiny_llama
from torchchat.models.errors import TorchchatError
from torchchat.models.parameters import checkpoint_names
from torchchat.models.sources.aliases import KNOWN_MODELS, find_known_model
from torchchat.models.sources.hub_config import read_config, translate_config
from torchchat.models.sources.identity import check_model_matches
from torchchat.models.sources.source import open_model
from torchchat.models.sources.weights import weight_shapes
from torchchat.quantize.plan import make_plan
from torchchat.quantize.recipe import Recipe


@pytest.mark.parametrize(
    ("alias", "published"),
    [
        ("llama3", 8_030_261_248),
        ("llama3.1-70b", 70_553_706_496),
        ("llama3.2-1b", 1_235_814_400),
        ("llama3-1b-guard", 1_498_482_688),
        ("llama3.2-3b", 3_212_749_824),
        ("llama2", 6_738_415_616),
        ("llama2-13b-chat", 13_015_864_320),
        ("llama2-70b-chat", 68_976_648_192),
        ("codellama-34b", 33_743_970_304),
        ("smollm2", 134_515_008),
        ("smollm2-360m", 361_821_120),
        ("smollm2-1.7b", 1_711_376_384),
        ("stories15M", 15_191_712),
        ("mistral", 7_241_732_096),
        ("qwen2.5-7b", 7_615_616_512),
        ("qwen3-8b", 8_190_735_360),
        ("gemma3-4b", 3_880_263_168),
    ],
)
def test_built_in_architectures_have_the_published_parameter_counts(alias, published):
    assert sum(map(math.prod, weight_shapes(find_known_model(alias).config).values())) == published


# What each model's config.json sets apart from transformers' defaults.
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
MISTRAL = {"model_type": "mistral", "max_position_embeddings": 32768, "rms_norm_eps": 1e-5}
QWEN3 = {"model_type": "qwen3", "num_key_value_heads": 8, "max_position_embeddings": 40960, "rope_theta": 1e6}
GRANITE = {
    "model_type": "granite",
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e7,
    "tie_word_embeddings": True,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.0078125,
    "residual_multiplier": 0.22,
    "logits_scaling": 16.0,
}
GRANITE_2B = GRANITE | {"rope_theta": 5e6, "attention_multiplier": 0.015625, "logits_scaling": 8.0}
GRANITE_30 = GRANITE | {"rope_theta": 1e4, "max_position_embeddings": 4096}
LLAMA = {"model_type": "llama", "max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
SCALING = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LLAMA31 = LLAMA | {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 5e5,
    "rope_scaling": SCALING | {"factor": 8.0},
}
LLAMA32 = LLAMA31 | {"rope_scaling": SCALING | {"factor": 32.0}, "tie_word_embeddings": True}
GEMMA3 = {
    "model_type": "gemma3",
    "text_config": {
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
}


@pytest.mark.parametrize(
    ("alias", "sizes", "settings"),
    [
        ("llama2-base", (32000, 4096, 11008, 32, 32), LLAMA),
        ("llama3.1-base", (128256, 4096, 14336, 32, 32), LLAMA31),
        ("llama3.2-1b", (128256, 2048, 8192, 16, 32), LLAMA32),
        ("llama3.2-3b", (128256, 3072, 8192, 28, 24), LLAMA32),
        ("granite3-8b", (49155, 4096, 12800, 40, 32), GRANITE_30),
        ("granite3.1-2b", (49155, 2048, 8192, 40, 32), GRANITE_2B),
        ("mistral-7b-v01-base", (32000, 4096, 14336, 32, 32), MISTRAL),
        ("mistral", (32000, 4096, 14336, 32, 32), MISTRAL | {"rope_theta": 1e6, "sliding_window": None}),
        ("granite3.1-8b", (49155, 4096, 12800, 40, 32), GRANITE),
        (
            "qwen2.5-7b",
            (152064, 3584, 18944, 28, 28),
            {"model_type": "qwen2", "num_key_value_heads": 4, "rope_theta": 1e6},
        ),
        ("qwen3-8b", (151936, 4096, 12288, 36, 32), QWEN3),
        ("gemma3-4b", (), GEMMA3),
    ],
)
def test_a_built_in_architecture_is_what_its_published_config_gives(alias, sizes, settings):
    assert find_known_model(alias).config == translate_config(
        dict(zip(SIZES, sizes, strict=False)) | settings
    )


@pytest.mark.parametrize("known", KNOWN_MODELS, ids=lambda known: known.aliases[0])
def test_every_alias_plans_with_random_weights_and_no_network(known, monkeypatch):
    monkeypatch.delattr("socket.socket")
    for alias in known.aliases:
        source = open_model(alias.upper(), random_weights=True)
        assert (source.name, source.config) == (known.name, known.config)
    plan = make_plan(source.config, Recipe("bfloat16", "cpu"), torch.device("cpu"), None)
    needed = {name for _, names in checkpoint_names(plan.decoder(tuned=False)) for name in names}
    assert needed == set(weight_shapes(source.config))


def test_a_name_beside_an_artifact_must_be_its_model(tmp_path):
    llama3 = find_known_model("llama3")
    shortened = replace(llama3.config, context_length=512)
    folder = save_tiny_llama(tmp_path / "tiny")
    tiny = read_config(folder / "config.json")

    check_model_matches("LLAMA3-chat", llama3.name, shortened)
    check_model_matches("llama3", "my-checkpoint", shortened)
    check_model_matches("Owner/Tiny", "owner/tiny", tiny)
    check_model_matches(f"{folder}/", "tiny", tiny)
    check_model_matches(str(folder), "owner/original", tiny)
    for model, name, config in [
        ("llama3-base", llama3.name, shortened),
        ("llama3", "tiny", tiny),
        ("owner/other", "tiny", tiny),
        (str(folder), llama3.name, shortened),
        (str(folder), "another-tune", tiny),
        (str(folder), "tiny", replace(tiny, layers=3)),
    ]:
        with pytest.raises(TorchchatError, match=f"holds {name}, not"):
            check_model_matches(model, name, config)


def test_names_recipes_and_text_import_nothing_heavy():
    code = (
        "import sys, torchchat.models.sources.identity, torchchat.models.text.stream, "
        "torchchat.models.progress, torchchat.quantize.recipe; print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[3], text=True)
    heavy = {"torch", "huggingface_hub", "tokenizers", "sentencepiece", "tiktoken", "jinja2", "rich"}
    assert not heavy & set(loaded.split())
