import json
import random
import shutil
from dataclasses import replace

import pytest
import sentencepiece
import tiktoken
import tokenizers
from tiktoken.load import load_tiktoken_bpe
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.tiny_models import CORPUS
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.text_files import read_text_assets
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.kinds.raw_bytes import byte_assets
from torchchat.models.text.stream import TextStream
from torchchat.models.text.tokenizer import load_tokenizer

VOCAB = 600
HARD_TEXT = "  naïve 日本語 👩‍👩‍👧 x = ' a'"
TEXTS = ["", "a", HARD_TEXT, CORPUS, "it's 12345\r\n\n\n  the end "]


@pytest.fixture(params=["byte-level", "sentencepiece", "configured", "converted", "tiktoken", "bytes"])
def assets(request, tokenizer_folders):
    if request.param == "bytes":
        return byte_assets(VOCAB)
    return read_text_assets(tokenizer_folders / request.param, VOCAB)


def stream(tokenizer, prompt_ids, ids):
    text = TextStream(tokenizer, prompt_ids, ())
    return "".join(map(text.push, ids)) + text.flush()


@pytest.mark.parametrize(
    "name", ["byte-level", "converted", "converted-legacy", "configured", "configured-legacy"]
)
def test_ids_and_text_are_those_of_transformers(tokenizer_folders, name):
    ours = load_tokenizer(read_text_assets(tokenizer_folders / name, VOCAB))
    theirs = AutoTokenizer.from_pretrained(tokenizer_folders / name.replace("configured", "converted"))
    for text in [*TEXTS, f"one{theirs.eos_token}two {theirs.bos_token} three"]:
        ids = ours.encode(text)
        assert ids == theirs.encode(text) and ids[0] == theirs.bos_token_id
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def test_ids_are_those_of_sentencepiece(tokenizer_folders):
    file = tokenizer_folders / "sentencepiece" / "tokenizer.model"
    assets, theirs = read_text_assets(file, VOCAB), sentencepiece.SentencePieceProcessor(str(file))
    assert assets.stop_ids == (theirs.eos_id(),)
    for text in TEXTS:
        ids = load_tokenizer(assets).encode(text)
        assert ids == theirs.encode(text, add_bos=True)
        assert load_tokenizer(assets).decode(ids) == text


def test_ids_are_those_of_tiktoken_with_llama3s_specials(tokenizer_folders, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    file = tokenizer_folders / "tiktoken" / "tokenizer.model"
    assets, ranks = read_text_assets(file, VOCAB), load_tiktoken_bpe(str(file))
    specials = {"<|start_header_id|>": len(ranks) + 6, "<|eot_id|>": len(ranks) + 9}
    pattern = TikTokenConverter().pattern
    theirs = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials)
    for text in [*TEXTS, "<|start_header_id|>the<|eot_id|>"]:
        assert load_tokenizer(assets).encode(text) == [
            len(ranks),
            *theirs.encode(text, allowed_special="all"),
        ]
    assert assets.stop_ids == tuple(len(ranks) + offset for offset in (1, 8, 9))


def test_a_stream_cut_anywhere_equals_the_one_shot_decode(assets):
    tokenizer = load_tokenizer(assets)
    ids = tokenizer.encode(HARD_TEXT)
    whole = tokenizer.decode(ids)
    assert whole.lstrip() == HARD_TEXT.lstrip()
    for cut in range(len(ids) + 1):
        text = stream(tokenizer, [], ids[:cut])
        assert text == tokenizer.decode(ids[:cut]) and whole.startswith(text)


def test_any_ids_stream_as_they_decode_even_past_the_tokenizer(assets):
    tokenizer, generator = load_tokenizer(assets), random.Random(0)
    for _ in range(50):
        ids = generator.choices(range(VOCAB + 10), k=30)
        assert stream(tokenizer, [], ids) == tokenizer.decode(ids)


def test_the_space_after_a_prompt_is_kept(assets):
    tokenizer = load_tokenizer(assets)
    prompt = tokenizer.encode("Once upon")
    assert stream(tokenizer, prompt, tokenizer.encode("Once upon a time")[len(prompt) :]) == " a time"


def test_assets_survive_storage(assets):
    description = json.loads(json.dumps(assets.describe()))
    assert TextAssets.restore(description, assets.files()) == assets
    with pytest.raises(TorchchatError, match="damaged"):
        TextAssets.restore(description, {})


def test_a_tokenizer_larger_than_the_vocabulary_is_refused(assets):
    with pytest.raises(TorchchatError, match="only 200"):
        load_tokenizer(replace(assets, vocab_size=200))


def test_bytes_that_were_not_utf8_are_refused(assets):
    with pytest.raises(TorchchatError, match="UTF-8"):
        load_tokenizer(assets).encode(b"caf\xe9".decode(errors="surrogateescape"))


@pytest.mark.parametrize("name", ["byte-level", "sentencepiece", "tiktoken"])
@pytest.mark.parametrize("length", [0, 100])
def test_a_truncated_tokenizer_is_refused(tokenizer_folders, name, length):
    assets = read_text_assets(tokenizer_folders / name, VOCAB)
    with pytest.raises(TorchchatError, match="Download it again"):
        load_tokenizer(replace(assets, tokenizer_file=assets.tokenizer_file[:length]))


def test_training_settings_and_windows_encodings_change_nothing(tokenizer_folders, tmp_path):
    folder = shutil.copytree(tokenizer_folders / "byte-level", tmp_path / "copy")
    clean = read_text_assets(folder, VOCAB)
    native = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    native.enable_truncation(8)
    native.enable_padding(length=1000)
    native.save(str(folder / "tokenizer.json"))
    for file in folder.iterdir():
        file.write_text(file.read_text("utf-8"), "utf-16")
    edited = read_text_assets(folder, VOCAB)
    assert edited.chat_template == clean.chat_template
    assert load_tokenizer(edited).encode(CORPUS) == load_tokenizer(clean).encode(CORPUS)


def test_a_decoder_that_cannot_stream_is_refused_by_name(tokenizer_folders, tmp_path):
    native = tokenizers.Tokenizer.from_file(str(tokenizer_folders / "byte-level" / "tokenizer.json"))
    native.decoder = tokenizers.decoders.WordPiece()
    native.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(TorchchatError, match="WordPiece"):
        read_text_assets(tmp_path, VOCAB)


def test_sentencepiece_honours_its_config(tokenizer_folders, tmp_path):
    folder = shutil.copytree(tokenizer_folders / "sentencepiece", tmp_path / "copy")
    added = {"400": {"content": "<|im_end|>", "special": True}}
    settings = {"add_bos_token": False, "eos_token": "<|im_end|>", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assets = read_text_assets(folder, VOCAB)
    assert (load_tokenizer(assets).encode("<|im_end|>"), assets.stop_ids) == ([400], (2, 400))
