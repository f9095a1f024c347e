import contextlib
import json
import math
import random
import sys

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoint_files import TOKENS, assert_logits, backend_of, finish, save_gguf
from tests.references import transformers_logits
from tests.tiny_models import CORPUS, save_tiny_model
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.formats.gguf.header import read_header
from torchchat.models.sources.formats.gguf.tensors import stored_tensor
from torchchat.models.sources.formats.gguf.text import embedded_text
from torchchat.models.sources.source import open_model
from torchchat.models.text.chat import encode_chat
from torchchat.models.text.tokenizer import load_tokenizer

TEXTS = [*CORPUS.splitlines(), "  naïve 日本語 👩‍👩‍👧 x = ' a'\n\n", ""]
# A GGUF cannot say all that a config can.
EXPRESSIBLE = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "granite": {},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {},
    "phi3": {},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3_text": {"query_pre_attn_scalar": 32, "num_hidden_layers": 6, "layer_types": None},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
}


def rope_divisors(folder):
    rotary = AutoModelForCausalLM.from_pretrained(folder).model.rotary_emb
    return (rotary.config.rope_parameters["rope_theta"] ** -(torch.arange(8) / 8) / rotary.inv_freq).tolist()


@pytest.mark.parametrize("family", EXPRESSIBLE)
def test_each_family_gives_the_logits_of_the_model_that_was_converted(tmp_path, family):
    folder = save_tiny_model(family, tmp_path, **EXPRESSIBLE[family])
    rope, metadata = {}, {}
    if family == "llama":
        rope = {"rope_freqs.weight": rope_divisors(folder)}
    if family == "phi3":
        factors = json.loads((folder / "config.json").read_text())["rope_parameters"]
        rope = {f"rope_factors_{span}.weight": factors[f"{span}_factor"] for span in ("short", "long")}
        metadata = {"phi3.rope.scaling.attn_factor": math.sqrt(1 + math.log(4, 16))}
    path = save_gguf(folder, tmp_path / "tiny.gguf", metadata=metadata, extra_tensors=rope)
    assert_logits(backend_of(path, max_seq_length=64), transformers_logits(folder, TOKENS))


def test_llama_3s_divisors_become_the_hubs_own_scaling(tmp_path):
    rope = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}
    folder = save_tiny_model("llama", tmp_path, rope_parameters=rope, max_position_embeddings=131072)
    path = save_gguf(folder, tmp_path / "a.gguf", extra_tensors={"rope_freqs.weight": rope_divisors(folder)})
    assert open_model(str(path)).config == open_model(str(folder)).config


def test_every_way_of_naming_a_gguf_opens_it(tiny_folder, tmp_path):
    expected = transformers_logits(tiny_folder, TOKENS)
    save_gguf(tiny_folder, tmp_path / "split.gguf", split_max_tensors=8)
    first, *_, last = sorted(tmp_path.iterdir())
    assert_logits(backend_of(first), expected)
    assert_logits(backend_of(checkpoint_path=tmp_path), expected)
    assert_logits(backend_of(gguf_path=save_gguf(tiny_folder, tmp_path / "no-suffix")), expected)
    last.unlink()
    with pytest.raises(TorchchatError, match=f"{last.name} is missing"):
        open_model(str(first))


def readable(kind):
    with contextlib.suppress(NotImplementedError):
        return gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind) is not None


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Random scales overflow.
@pytest.mark.parametrize("kind", gguf.GGMLQuantizationType, ids=lambda kind: kind.name)
def test_a_tensor_type_is_read_as_the_gguf_package_reads_it_or_is_refused(tmp_path, kind):
    path = tmp_path / "one.gguf"
    data = np.random.default_rng(0).integers(256, size=gguf.quant_shape_to_byte_shape((5, 512), kind))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("matrix", data.astype(np.uint8), raw_dtype=kind)
    finish(writer)
    header = read_header(path)[1]["matrix"]
    if not readable(kind):
        with pytest.raises(TorchchatError, match=f"type {kind.name}"):
            stored_tensor(path, "matrix", header)
        return
    expected = gguf.dequantize(gguf.GGUFReader(path).tensors[0].data, kind)
    for rows in slice(1, 3), torch.tensor([4, 0]):
        values = stored_tensor(path, "matrix", header).read(rows).float()
        torch.testing.assert_close(values, torch.tensor(expected)[rows], rtol=0, atol=0, equal_nan=True)


def test_a_byte_level_tokenizer_its_template_and_its_stop_ids_come_from_the_file(tiny_folder, tmp_path):
    metadata = {"tokenizer.ggml.eot_token_id": 7, "tokenizer.ggml.add_bos_token": True}
    path = save_gguf(tiny_folder, tmp_path / "tiny.gguf", metadata=metadata)
    text, theirs = open_model(str(path)).text, AutoTokenizer.from_pretrained(tiny_folder)
    ours = load_tokenizer(text)
    for sample in TEXTS:
        assert ours.encode(sample) == theirs.encode(sample)
        assert ours.decode(ours.encode(sample)) == sample
    messages = [{"role": "user", "content": "Hello"}]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert encode_chat(text, ours, messages) == expected
    assert text.stop_ids == open_model(str(path), tokenizer_path=tiny_folder).text.stop_ids == (2, 7)


def test_a_sentencepiece_vocabulary_gives_the_ids_of_its_model(tokenizer_folders, tmp_path):
    theirs = sentencepiece.SentencePieceProcessor(str(tokenizer_folders / "sentencepiece/tokenizer.model"))
    ids = range(len(theirs))
    kinds = [
        2 if theirs.IsUnknown(i) else 3 if theirs.IsControl(i) else 6 if theirs.IsByte(i) else 1 for i in ids
    ]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [*map(theirs.IdToPiece, ids), "<|end|>", "[PAD]"],
        "tokenizer.ggml.scores": [*map(theirs.GetScore, ids), -1000.0, -1000.0],
        "tokenizer.ggml.token_type": [*kinds, 4, 5],
    }
    text = embedded_text(tmp_path, metadata, 402)
    ours = load_tokenizer(text)
    for sample in TEXTS:
        assert ours.encode(sample) == theirs.encode(sample, add_bos=True)
        assert ours.decode(ours.encode(sample)) == sample
    assert text.stop_ids == (2, 400)
    phi3 = load_tokenizer(embedded_text(tmp_path, metadata | {"general.architecture": "phi3"}, 402))
    assert phi3.encode("<|end|>\nHello") == [1, 400, *theirs.encode("Hello")]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "mamba"}, "'mamba' is not supported. Supported: llama"),
        ({"llama.expert_count": 8}, "llama.expert_count = 8 is not supported"),
        ({"llama.attention.causal": False}, "llama.attention.causal"),
        ({"llama.rope.dimension_count": 8}, "rope.dimension_count = 8"),
        ({"llama.rope.scaling.type": "spiral"}, "spiral"),
        ({"llama.block_count": 3}, "lacks model.layers.2"),
        ({"tokenizer.ggml.pre": "viking"}, "'viking'.*--tokenizer-path"),
        ({"tokenizer.ggml.model": "rwkv"}, "'rwkv'.*--tokenizer-path"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(tiny_folder, tmp_path, metadata, message):
    with pytest.raises(TorchchatError, match=message):
        open_model(str(save_gguf(tiny_folder, tmp_path / "tiny.gguf", metadata=metadata)))


def test_only_a_gguf_needs_the_gguf_package(tiny_folder, tmp_path, monkeypatch):
    path = save_gguf(tiny_folder, tmp_path / "tiny.gguf")
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert open_model(str(tiny_folder)).name == "tiny"
    with pytest.raises(TorchchatError, match="pip install gguf"):
        open_model(str(path))


def test_a_damaged_file_gives_only_clean_errors(tiny_folder, tmp_path):
    path = save_gguf(tiny_folder, tmp_path / "tiny.gguf", lambda name: "Q4_0")
    whole, end = path.read_bytes(), min(header.offset for header in read_header(path)[1].values())
    for size in 0, 10, end // 2, end + 100, len(whole) - 100:
        path.write_bytes(whole[:size])
        with pytest.raises(TorchchatError, match="truncated"):
            open_model(str(path))
    generator, refusals = random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[generator.randrange(*generator.choice([(0, 700), (0, end), (end - 1800, end)]))] ^= (
            1 << generator.randrange(8)
        )
        path.write_bytes(damaged)
        try:
            open_model(str(path))
        except TorchchatError:
            refusals += 1
    assert refusals > 150
