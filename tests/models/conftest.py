import base64
import io
import json
import shutil

import pytest
import sentencepiece
from transformers import LlamaTokenizer

from tests.tiny_models import CORPUS, save_tiny_tokenizer

SENTENCEPIECE_TEMPLATE = (
    "{% for message in messages %}{{ bos_token }}[{{ message.role }}] {{ message.content }}{{ eos_token }}"
    "{% endfor %}"
)


@pytest.fixture(scope="session")
def tokenizer_folders(tmp_path_factory):
    """One folder for each way in which a tokenizer is published."""
    root = tmp_path_factory.mktemp("tokenizers")
    save_tiny_tokenizer(root / "byte-level")
    for name in "sentencepiece", "tiktoken":
        (root / name).mkdir()

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        num_threads=1,
    )
    (root / "sentencepiece" / "tokenizer.model").write_bytes(model.getvalue())

    merged = [b"he", b"the", b" the", b"in", b"  ", b"\n\n", b"12", b"123", b"1234", b"'s", b"\xe6\x97"]
    tokens = [bytes([byte]) for byte in range(256)] + merged
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (root / "tiktoken" / "tokenizer.model").write_bytes(b"".join(lines))

    # A Hub Llama 2 holds the SentencePiece model and its conversion, with one of two rules for spaces.
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    for suffix, legacy in ("", False), ("-legacy", True):
        configured = shutil.copytree(root / "sentencepiece", root / f"configured{suffix}")
        converted = root / f"converted{suffix}"
        vocab = {pieces.id_to_piece(i): i for i in range(pieces.get_piece_size())}
        splits = ((piece[:cut], piece[cut:]) for piece in vocab for cut in range(1, len(piece)))
        merges = [pair for pair in splits if pair[0] in vocab and pair[1] in vocab]
        settings = {"legacy": legacy, "add_bos_token": True, "chat_template": SENTENCEPIECE_TEMPLATE}
        LlamaTokenizer(vocab=vocab, merges=merges, **settings).save_pretrained(converted)
        settings |= {
            "tokenizer_class": "LlamaTokenizer",
            "bos_token": "<s>",
            "eos_token": {"content": "</s>", "__type": "AddedToken"},
        }
        for folder in configured, converted:
            (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return root
