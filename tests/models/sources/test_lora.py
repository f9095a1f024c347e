import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.checkpoint_files import TOKENS, assert_logits, backend_of, edit_json, save_gguf
from tests.tiny_models import save_tiny_model
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.source import open_model
from torchchat.runner.api import load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on tied and saved embeddings


@torch.no_grad()
def save_adapter(base, folder, safetensors=True, **options):
    """Returns the adapted model, with noise added to all that PEFT would train."""
    model = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 4, "lora_alpha": 16, "target_modules": "all-linear"} | options)
    )
    for weight in model.parameters():
        weight += 0.05 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder, safe_serialization=safetensors, save_embedding_layers=False)
    return model.eval()


@torch.no_grad()
def logits_of(model):
    return model(input_ids=torch.tensor([TOKENS])).logits[0]


@pytest.fixture(scope="module")
def adapter(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter") / "tuned"
    return folder, save_adapter(tiny_folder, folder)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"safetensors": False, "use_rslora": True, "bias": "all"}),
        ("llama", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\.mlp\..*": 3}}),
        ("llama", {"use_dora": True}),
        ("llama", {"lora_bias": True, "layers_to_transform": [1], "target_modules": ["v_proj"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("granite", {"target_modules": ["embed_tokens"]}),  # Its head is tied.
        ("granite", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("granite", {"modules_to_save": ["lm_head"]}),
        ("granite", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("phi3", {}),
        ("gemma2", {"target_modules": ["embed_tokens", "k_proj"], "modules_to_save": ["input_layernorm"]}),
        ("gemma3", {}),
    ],
)
def test_logits_are_pefts(tmp_path, family, options):
    base = save_tiny_model(family, tmp_path / "base")
    expected = logits_of(save_adapter(base, tmp_path / "tuned", **options))
    assert_logits(backend_of(base, adapter_path=tmp_path / "tuned", max_seq_length=64), expected)


def test_an_adapter_fits_the_base_in_another_format(tiny_folder, adapter, tmp_path):
    backend = backend_of(save_gguf(tiny_folder, tmp_path / "tiny.gguf"), adapter_path=adapter[0])
    assert_logits(backend, logits_of(adapter[1]))
    assert backend.description.notices == ("The adapter tuned is merged into the weights.",)


def test_an_adapter_is_merged_before_quantizing(tiny_folder, tmp_path):
    merged = shutil.copytree(tiny_folder, tmp_path / "merged")
    save_adapter(tiny_folder, tmp_path / "tuned").merge_and_unload().save_pretrained(merged)
    recipe = {"linear:int4": {"groupsize": 32}}
    ours = backend_of(tiny_folder, adapter_path=tmp_path / "tuned", quantize=recipe).decoder.blocks[1].qkv
    torch.testing.assert_close(
        ours.dense(), backend_of(merged, quantize=recipe).decoder.blocks[1].qkv.dense()
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.layers.9.mlp.up_proj.lora_A.weight", "layers.9.mlp.up_proj.lora_A.weight fits nowhere"),
        ("model.layers.0.mlp.up_proj.lora_A.weight", r"up_proj fits nowhere.*\(4, 5\)"),
        ("model.layers.0.mlp.up_proj.lora_E", "lora_E"),
        ("score.weight", "score.weight fits nowhere"),
        ("lm_head.weight", r"\[4, 5\], and the model's \[512, 96\]"),
    ],
)
def test_a_tensor_that_fits_nowhere_is_an_error(tiny_folder, adapter, tmp_path, name, message):
    file = shutil.copytree(adapter[0], tmp_path / "tuned") / "adapter_model.safetensors"
    tensors = load_file(adapter[0] / file.name)
    save_file(tensors | {f"base_model.model.{name}": torch.ones(4, 5)}, file)
    with pytest.raises(TorchchatError, match=message):
        open_model(str(tiny_folder), adapter_path=file)


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [3]},
        {"lora_alpha": "16"},
        {"rank_pattern": {"(": 2}},
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(tiny_folder, adapter, tmp_path, setting):
    edit_json(shutil.copytree(adapter[0], tmp_path / "tuned") / "adapter_config.json", **setting)
    with pytest.raises(TorchchatError, match=f": {next(iter(setting))} "):
        open_model(str(tiny_folder), adapter_path=tmp_path / "tuned")


def test_beside_an_artifact_files_are_checked_or_refused(tiny_folder, tiny_artifact, adapter, tmp_path):
    assert load(save_gguf(tiny_folder, tmp_path / "same.gguf"), dso_path=tiny_artifact).mode == "static"
    other = save_gguf(tiny_folder, tmp_path / "other.gguf", metadata={"llama.rope.freq_base": 5e5})
    for options, message in [
        ({"adapter_path": adapter[0]}, "Leave --adapter-path out"),
        ({"params_table": "7B"}, "another architecture.*--params-table"),
        ({"gguf_path": other}, "rope_base.*--gguf-path"),
    ]:
        with pytest.raises(TorchchatError, match=message):
            load(tiny_artifact, **options)
