import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaForCausalLM

from tests.tiny_models import save_tiny_llama
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.source import open_model
from torchchat.models.sources.weights import EMBEDDING, HEAD, weight_shapes
from torchchat.models.text.tokenizer import load_tokenizer

CPU = torch.device("cpu")
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tiny")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", metadata={"format": "pt"})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_shard_size": "100KB", "dtype": torch.bfloat16},
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "head_dim": 32},
    ],
)
def test_every_tensor_is_the_one_that_transformers_loads(tmp_path, options):
    source = open_model(str(save_tiny_llama(tmp_path / "tiny", **options)))
    expected = dict(LlamaForCausalLM.from_pretrained(tmp_path / "tiny", dtype="auto").named_parameters())
    assert (source.name, source.random_weights) == ("tiny", False)
    assert set(weight_shapes(source.config)) == set(expected)
    for name, tensor in expected.items():
        torch.testing.assert_close(source.weights.load(name, CPU), tensor, rtol=0, atol=0)


@pytest.mark.parametrize("absent", [None, HEAD, EMBEDDING])
def test_a_tied_matrix_loads_under_either_name_or_both(folder, absent):
    matrix = torch.randn(512, 96)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, {name: None if name == absent else matrix for name in (HEAD, EMBEDDING)})
    source = open_model(str(folder))
    assert source.config.tied_head
    assert torch.equal(source.weights.load(EMBEDDING, CPU), matrix)


def test_a_tied_config_with_a_different_head_uses_that_head_as_transformers_does(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    source = open_model(str(folder))
    assert not source.config.tied_head
    assert torch.equal(
        source.weights.load(HEAD, CPU), LlamaForCausalLM.from_pretrained(folder).lm_head.weight
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({HEAD: None}, "no lm_head.weight.*tie_word_embeddings"),
        ({NORM: None}, f"lacks {NORM}"),
        ({NORM: torch.ones(95)}, r"\[95\].*\[96\]"),
        ({NORM: torch.ones(96, dtype=torch.int8)}, "I8"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(96)}, "q_proj.bias.*does not explain"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(folder, changes, message):
    edit_tensors(folder, changes)
    with pytest.raises(TorchchatError, match=message):
        open_model(str(folder))


def test_a_truncated_or_missing_shard_is_named(tmp_path):
    shard = sorted(save_tiny_llama(tmp_path, max_shard_size="300KB").glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(TorchchatError, match=f"{shard.name} is truncated"):
        open_model(str(tmp_path))
    shard.unlink()
    with pytest.raises(TorchchatError, match=f"{shard.name} is missing"):
        open_model(str(tmp_path))


def test_parts_come_from_their_own_paths_or_from_the_named_model(folder, tmp_path):
    whole = open_model(str(folder))
    assert open_model(checkpoint_path=folder).text == whole.text
    (tmp_path / "tuned").mkdir()
    file = (folder / "model.safetensors").rename(tmp_path / "tuned" / "step-9.safetensors")
    with pytest.raises(TorchchatError, match="--params-path"):
        open_model(checkpoint_path=file)
    with pytest.raises(TorchchatError, match="--tokenizer-path"):
        open_model(checkpoint_path=file, params_path=folder / "config.json")
    for source in (
        open_model(
            checkpoint_path=file, params_path=folder / "config.json", tokenizer_path=folder / "tokenizer.json"
        ),
        open_model(str(folder), checkpoint_path=file),
    ):
        assert (source.name, source.config, source.text) == ("tuned", whole.config, whole.text)


def test_stop_ids_join_every_file_that_names_one(folder):
    edit_json(folder / "config.json", eos_token_id=5)
    edit_json(folder / "generation_config.json", eos_token_id=[5, 7])
    assert open_model(str(folder)).text.stop_ids == (2, 5, 7)


def test_mistaken_arguments_are_explained(folder):
    (folder / "model.pth").touch()
    for model, paths, message in [
        (None, {}, "Name a model"),
        ("smolm2", {}, "Did you mean smollm2"),
        ("/no/such/folder", {}, "not an alias"),
        (str(folder / "model.safetensors"), {}, "--checkpoint-path"),
        (None, {"checkpoint_path": folder / "absent"}, "does not exist"),
        (None, {"checkpoint_path": folder / "model.pth"}, "model.pth is truncated"),
        ("llama3", {"checkpoint_path": folder}, "not a meta-llama.*vocab_size is 512"),
    ]:
        with pytest.raises(TorchchatError, match=message):
            open_model(model, **paths)


def test_random_weights_are_seeded_by_name_and_ignore_eos(folder):
    edit_json(folder / "config.json", attention_bias=True)
    (folder / "model.safetensors").unlink()
    first = open_model(str(folder), random_weights=True)
    second = open_model(params_path=folder / "config.json", tokenizer_path=folder, random_weights=True)
    assert (first.text.kind, second.text.kind) == ("bytes", "huggingface")
    assert first.text.stop_ids == second.text.stop_ids == ()
    embedding, head = first.weights.load(EMBEDDING, CPU), first.weights.load(HEAD, CPU)
    assert torch.equal(second.weights.load(HEAD, CPU), head) and not torch.equal(embedding, head)
    assert head.dtype == torch.bfloat16 and head.float().std().item() == pytest.approx(0.02, rel=0.05)
    norm = first.weights.load(NORM, CPU)
    assert norm.min() > 0.5 and norm.std() > 0.05
    assert first.weights.load("model.layers.1.self_attn.o_proj.bias", CPU).any()


def test_random_weights_of_an_alias_show_something_for_every_token():
    source = open_model("LLaMA3-70B", random_weights=True)
    assert (source.name, source.random_weights) == ("meta-llama/Meta-Llama-3-70B-Instruct", True)
    assert source.weights.load("model.layers.79.input_layernorm.weight", CPU).shape == (8192,)
    assert all(map(load_tokenizer(source.text).token_bytes, range(source.config.vocab_size)))
