import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint_files import TOKENS, assert_logits, backend_of, pair_up
from tests.references import transformers_logits
from tests.tiny_models import save_tiny_llama
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.aliases import find_known_model
from torchchat.models.sources.formats.meta_params import table_config, table_entry, translate_params
from torchchat.models.sources.source import open_model
from torchchat.models.sources.weights import weight_shapes

PARAMS = {"dim": 96, "n_layers": 2, "n_heads": 6, "n_kv_heads": 2, "norm_eps": 1e-5, "vocab_size": -1}
PARAMS |= {"multiple_of": 32, "ffn_dim_multiplier": 0.6}
META_WORDS = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attention.w{x}" for x in "qkvo"},
    **{f"mlp.{x}_proj": f"feed_forward.w{i}" for i, x in enumerate(("gate", "down", "up"), start=1)},
}


@pytest.fixture(scope="module")
def expected(tiny_folder):
    return transformers_logits(tiny_folder, TOKENS)


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """Holds only the tokenizer."""
    ignored = shutil.ignore_patterns("config.json", "*.safetensors")
    return shutil.copytree(tiny_folder, tmp_path / "tiny", ignore=ignored)


def meta_name(name):
    for hub, meta in META_WORDS.items():
        name = name.replace(hub, meta)
    return name


def meta_tensors(hub_folder):
    tensors = load_file(hub_folder / "model.safetensors")
    return {meta_name(name): pair_up(name, tensor, 16) for name, tensor in tensors.items()}


@pytest.mark.parametrize("sharded", [False, True])
def test_a_hub_folder_of_bin_files(tiny_folder, folder, sharded):
    shutil.copy(tiny_folder / "config.json", folder)
    tensors = load_file(tiny_folder / "model.safetensors")
    files = {name: f"pytorch_model{f'-{i % 2}' * sharded}.bin" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    if sharded:
        (folder / "pytorch_model.bin.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )
    assert_logits(backend_of(folder), transformers_logits(folder, TOKENS))


@pytest.mark.parametrize(("shards", "embedding_axis"), [(1, 0), (2, 0), (2, 1)])
def test_metas_consolidated_files(tiny_folder, folder, expected, shards, embedding_axis):
    (folder / "params.json").write_text(json.dumps(PARAMS))
    axes = {"wo": 1, "w2": 1, "tok_embeddings": embedding_axis}
    for i in range(shards):
        shard = {
            name: t.chunk(shards, axes.get(name.split(".")[-2], 0))[i].clone() if t.dim() == 2 else t
            for name, t in meta_tensors(tiny_folder).items()
        }
        torch.save(shard | {"rope.freqs": torch.ones(8)}, folder / f"consolidated.{i:02}.pth")
    assert_logits(backend_of(folder), expected)
    assert_logits(backend_of(checkpoint_path=folder / "consolidated.00.pth"), expected)


def test_torchchats_model_pth_with_fused_attention(tiny_folder, folder, tmp_path, expected):
    tensors = meta_tensors(tiny_folder)
    for prefix in "layers.0.attention.w", "layers.1.attention.w":
        tensors[f"{prefix}qkv.weight"] = torch.cat([tensors.pop(f"{prefix}{x}.weight") for x in "qkv"])
    torch.save(tensors, folder / "model.pth")
    params = {"dim": 96, "n_layers": 2, "n_heads": 6, "n_local_heads": 2, "hidden_dim": 160, "block_size": 64}
    (tmp_path / "sizes.json").write_text(json.dumps(params | {"rope_base": 10000, "use_tiktoken": True}))
    assert_logits(
        backend_of(checkpoint_path=folder / "model.pth", params_path=tmp_path / "sizes.json"), expected
    )
    with pytest.raises(TorchchatError, match="--params-path, or give --params-table"):
        open_model(checkpoint_path=folder / "model.pth")
    with pytest.raises(TorchchatError, match=r"lacks model\.layers\.2"):
        open_model(checkpoint_path=folder / "model.pth", params_table="7B")


def blank_tensors(config):
    return {meta_name(name): torch.zeros(1).expand(shape) for name, shape in weight_shapes(config).items()}


def test_a_stories_alias_opens_its_own_file(tokenizer_folders, tmp_path):
    folder = shutil.copytree(tokenizer_folders / "sentencepiece", tmp_path / "stories15M")
    config = find_known_model("stories15M").config
    args = {
        "dim": 288,
        "n_layers": 6,
        "n_heads": 6,
        "vocab_size": 32000,
        "multiple_of": 32,
        "max_seq_len": 256,
    }
    torch.save({"model": blank_tensors(config), "model_args": args}, folder / "stories15M.pt")
    source = open_model("stories15m", model_directory=tmp_path)
    assert (source.name, source.config, source.text.stop_ids) == ("stories15M", config, (2,))


def test_sizes_come_from_the_table_or_the_folders_name(folder, caplog):
    config = find_known_model("stories15M").config
    torch.save(blank_tensors(config), folder / "model.pth")
    assert open_model(checkpoint_path=folder / "model.pth", params_table="stories15m").config == config
    assert open_model("stories15M", checkpoint_path=folder / "model.pth").config == config
    assert open_model(checkpoint_path=folder.rename(folder.with_name("my-stories15M"))).config == config
    assert "sizes of stories15M" in caplog.text
    assert table_entry(folder / "Mistral-7B-tuned") == "Mistral-7B"
    assert table_config("30B").head_dim * table_config("30B").heads == 6656
    with pytest.raises(TorchchatError, match=r"8B is unknown.*Meta-Llama-3-8B"):
        table_config("8B")


def test_a_stories_file_brings_its_sizes_and_its_tied_head(tmp_path):
    hub = save_tiny_llama(tmp_path, tie_word_embeddings=True, intermediate_size=256)
    tensors = meta_tensors(hub)
    tensors["output.weight"] = tensors["tok_embeddings.weight"]
    args = PARAMS | {"vocab_size": 512, "ffn_dim_multiplier": None, "max_seq_len": 64, "dropout": 0.1}
    model = {f"_orig_mod.{name}": tensor for name, tensor in tensors.items()}
    torch.save({"model": model, "model_args": args, "best_val_loss": torch.tensor(1.0)}, hub / "stories.pt")
    backend = backend_of(checkpoint_path=hub / "stories.pt")
    assert backend.description.config == open_model(str(hub)).config
    assert_logits(backend, transformers_logits(hub, TOKENS))


LLAMA3 = {"n_heads": 32, "n_kv_heads": 8, "vocab_size": 128256, "norm_eps": 1e-5, "rope_theta": 5e5}
LLAMA3_8B = LLAMA3 | {"dim": 4096, "n_layers": 32, "multiple_of": 1024, "ffn_dim_multiplier": 1.3}
LLAMA32_1B = LLAMA3 | {"dim": 2048, "n_layers": 16, "multiple_of": 256, "ffn_dim_multiplier": 1.5}


@pytest.mark.parametrize(
    ("alias", "params"),
    [
        ("llama2", {"dim": 4096, "multiple_of": 256, "n_heads": 32, "n_layers": 32, "vocab_size": -1}),
        ("llama3", LLAMA3_8B),
        ("llama3.1", LLAMA3_8B | {"use_scaled_rope": True}),
        ("llama3.2-1b", LLAMA32_1B | {"use_scaled_rope": True, "tie_word_embeddings": True}),
    ],
)
def test_metas_params_mean_what_the_hubs_config_does(alias, params):
    assert translate_params(params, None) == find_known_model(alias).config


def test_an_unknown_param_is_refused():
    with pytest.raises(TorchchatError, match=r"moe = .* is not supported"):
        translate_params(PARAMS | {"moe": {"num_experts": 8}}, None)


class Custom:
    revived = False

    def __getstate__(self):
        return {"size": 1}

    def __setstate__(self, state):
        Custom.revived = True


def test_a_pickle_with_a_custom_class_is_refused_and_not_run(folder):
    torch.save({"norm.weight": torch.ones(96), "extra": Custom()}, folder / "model.pth")
    with pytest.raises(TorchchatError, match=r"more than tensors \(.*Custom\)"):
        open_model(checkpoint_path=folder / "model.pth")
    assert not Custom.revived
