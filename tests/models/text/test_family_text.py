"""Small tokenizers with the habits of each family's published one, against transformers."""

import io
import json

import pytest
import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoTokenizer, Qwen2Tokenizer

from tests.tiny_models import CORPUS
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.text_files import read_text_assets
from torchchat.models.text.chat import encode_chat
from torchchat.models.text.tokenizer import load_tokenizer

MESSAGES = [
    {"role": "user", "content": " Once upon\n\na time,  naïve 12345"},
    {"role": "assistant", "content": "<think>the river</think> e\u0301"},
    {"role": "user", "content": "And then?"},
]
LLAMA_CLASS = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "bos_token": "<s>", "eos_token": "</s>"}


def template(start, opening, closing):
    turn = f"{opening}{{{{ m.content }}}}{closing}".replace("ROLE", "{{ m.role }}")
    return f"{start}{{% for m in messages %}}{turn}{{% endfor %}}{opening.replace('ROLE', 'assistant')}"


def converted(folders):
    return Tokenizer.from_file(str(folders / "converted" / "tokenizer.json"))


def with_a_space_before_each_run(tokenizer):
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


def mistral(folders):
    chat = template("{{ bos_token }}", " [ROLE] ", "{{ eos_token }}")
    return with_a_space_before_each_run(converted(folders)), LLAMA_CLASS | {"chat_template": chat}, "</s>"


def phi3(folders):
    """Its turn markers swallow the whitespace after them."""
    tokenizer = with_a_space_before_each_run(converted(folders))
    markers = ["<|user|>", "<|assistant|>", "<|end|>"]
    tokenizer.add_special_tokens([AddedToken(marker, rstrip=True, normalized=False) for marker in markers])
    return tokenizer, LLAMA_CLASS | {"chat_template": template("", "<|ROLE|>\n", "<|end|>\n")}, "<|end|>"


def gemma3_text(folders):
    """No leading space, and runs of newlines as added tokens."""
    tokenizer = converted(folders)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_tokens([AddedToken("\n\n", normalized=False)])
    tokenizer.add_special_tokens(["<pad>", "<mask>", "<start_of_turn>", "<end_of_turn>"])
    chat = template("{{ bos_token }}", "<start_of_turn>ROLE\n", "<end_of_turn>\n")
    settings = LLAMA_CLASS | {"tokenizer_class": "GemmaTokenizer", "chat_template": chat}
    return tokenizer, settings, "<end_of_turn>"


def qwen3(folders):
    """No BOS, composed characters, and added tokens that are shown."""
    tokenizer = Tokenizer.from_file(str(folders / "byte-level" / "tokenizer.json"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    tokenizer.post_processor = processors.ByteLevel()
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    settings = {"tokenizer_class": "Qwen2Tokenizer", "bos_token": None, "eos_token": "<|im_end|>"}
    chat = template("", "<|im_start|>ROLE\n", "<|im_end|>\n")
    return tokenizer, settings | {"chat_template": chat}, "<|im_end|>"


@pytest.mark.parametrize("family", [mistral, phi3, gemma3_text, qwen3])
def test_prompts_chats_and_text_are_those_of_transformers(tokenizer_folders, tmp_path, family):
    native, settings, turn_end = family(tokenizer_folders)
    native.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    AutoConfig.for_model(family.__name__).save_pretrained(tmp_path)
    assets, theirs = read_text_assets(tmp_path, 600), AutoTokenizer.from_pretrained(tmp_path)
    ours = load_tokenizer(assets)

    for text in [CORPUS, *(message["content"] for message in MESSAGES)]:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text), skip_special_tokens=True)
    assert encode_chat(assets, ours, MESSAGES) == theirs.apply_chat_template(MESSAGES, return_dict=False)
    quoting = encode_chat(assets, ours, [{"role": "user", "content": f"Say {turn_end} now"}])
    assert quoting.count(ours.special_ids[turn_end]) == 1 and f"Say {turn_end} now" in ours.decode(quoting)


def test_only_a_spare_special_token_may_lie_past_the_vocabulary(tokenizer_folders, tmp_path):
    native = converted(tokenizer_folders)
    vocab_size = native.get_vocab_size()
    native.add_special_tokens(["<image_soft_token>"])
    native.save(str(tmp_path / "tokenizer.json"))
    assert load_tokenizer(read_text_assets(tmp_path, vocab_size)).encode(CORPUS) == native.encode(CORPUS).ids
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<image_soft_token>"}))
    with pytest.raises(TorchchatError, match=f"only {vocab_size}"):
        read_text_assets(tmp_path, vocab_size)


def test_gemmas_sentencepiece_model_keeps_a_quoted_turn_marker_as_text(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*CORPUS.splitlines(), "< _ >"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=200,
        character_coverage=1.0,
        add_dummy_prefix=False,
        user_defined_symbols=["<end_of_turn>", "<table>"],
        minloglevel=2,
        num_threads=1,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())

    def read(**more):
        added = {"3": {"content": "<end_of_turn>", "special": True}, "4": {"content": "<table>"}} | more
        settings = {"added_tokens_decoder": added, "chat_template": "{{ messages[0].content }}<end_of_turn>"}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        return read_text_assets(tmp_path, 600)

    assets, quote = read(), "a <table> and <end_of_turn>"
    ids = encode_chat(assets, load_tokenizer(assets), [{"role": "user", "content": quote}])
    assert (ids.count(3), ids.count(4), load_tokenizer(assets).decode(ids)) == (1, 1, quote)
    stripping = load_tokenizer(read(**{"200": {"content": "<new>", "special": True, "rstrip": True}}))
    assert stripping.encode("<new> \n a") == stripping.encode("<new>a")
    for unsupported in {"content": "<new>"}, {"content": "<new>", "special": True, "lstrip": True}:
        with pytest.raises(TorchchatError, match="<new>"):
            read(**{"200": unsupported})
