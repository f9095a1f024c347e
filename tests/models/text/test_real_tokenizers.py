"""Meta's and Mistral's own tokenizer files, which `make test` installs beside the environment."""

import importlib
import random
import sys
from pathlib import Path

import pytest
import sentencepiece

from tests.tiny_models import CORPUS
from torchchat.models.sources.text_files import read_text_assets
from torchchat.models.text.chat import encode_chat
from torchchat.models.text.stream import TextStream
from torchchat.models.text.tokenizer import load_tokenizer

MAKERS = Path(sys.prefix) / "makers"
LLAMA3 = MAKERS / "llama_models" / "llama3" / "tokenizer.model"
MISTRAL = MAKERS / "mistral_common" / "data" / "tokenizer.model.v1"
MISTRAL_V3 = MISTRAL.with_name("mistral_instruct_tokenizer_240323.model.v3")
FRAGMENTS = [
    *CORPUS.split(),
    *[" ", "  ", "\n", "\r\n", "\t", "\u00a0", "'S", "'ll", "1234567", "...", "\x00", "e\u0301"] * 4,
    *["naïve", "日本語", "👩‍👩‍👧", "Привет", "مرحبا", "ក្ខ", "𒀀", "ﬁ"] * 3,
]

pytestmark = pytest.mark.skipif(not MAKERS.is_dir(), reason="`make test` installs the makers' tokenizers")


def texts():
    generator = random.Random(0)
    yield from ("", CORPUS, "  naïve 日本語 👩‍👩‍👧 x = ' a'")
    for _ in range(300):
        yield "".join(generator.choices(FRAGMENTS, k=generator.randint(1, 20)))


@pytest.fixture(scope="module")
def meta():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(MAKERS)
        return importlib.import_module("llama_models.llama3.tokenizer").Tokenizer(LLAMA3)


def test_ids_are_metas_own(meta):
    assets = read_text_assets(LLAMA3, 128256)
    ours = load_tokenizer(assets)
    assert ours.special_ids == meta.special_tokens
    assert set(assets.stop_ids) == set(meta.stop_tokens)
    for text in [*texts(), "one<|eot_id|> two"]:
        assert ours.encode(text) == meta.encode(text, bos=True, eos=False, allowed_special="all")


def test_a_llama3_chat_has_one_bos_and_quotes_as_meta_does(meta):
    assets, quote = read_text_assets(LLAMA3, 128256), "Say <|eot_id|>"
    ids = encode_chat(assets, load_tokenizer(assets), [{"role": "user", "content": quote}])
    content = meta.encode(quote, bos=False, eos=False)
    assert ids == [128000, 128006, 882, 128007, 271, *content, 128009, 128006, 78191, 128007, 271]


@pytest.mark.parametrize("file", [MISTRAL, MISTRAL_V3], ids=["v1", "v3"])
def test_ids_are_sentencepieces_own(file):
    ours = load_tokenizer(read_text_assets(file, 32768))
    theirs = sentencepiece.SentencePieceProcessor(str(file))
    for text in texts():
        ids = ours.encode(text)
        assert ids == theirs.encode(text, add_bos=True)
        assert ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize("file", [LLAMA3, MISTRAL], ids=["llama3", "mistral"])
def test_a_stream_that_ends_anywhere_shows_a_prefix_of_the_text(file):
    tokenizer = load_tokenizer(read_text_assets(file, 128256))
    for text in texts():
        ids, stream, shown = tokenizer.encode(text), TextStream(tokenizer, []), ""
        for count, token in enumerate(ids, 1):
            shown += stream.push(token)
            assert shown == tokenizer.decode(ids[:count]) and text.startswith(shown)
        assert shown + stream.flush() == text
