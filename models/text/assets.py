"""Everything that a model needs to read and write text, in the form that artifacts store."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torchchat.models.errors import TorchchatError
from torchchat.models.records import read_record

TokenizerKind = Literal["huggingface", "sentencepiece", "tiktoken", "bytes"]
SpacePrefix = Literal["first", "always", "never"]

_TOKENIZER_FILES: dict[str, str | None] = {
    "huggingface": "tokenizer.json",
    "sentencepiece": "tokenizer.model",
    "tiktoken": "tokenizer.tiktoken",
    "bytes": None,
}
_TEMPLATE_FILE = "chat_template.jinja"


@dataclass(frozen=True)
class TextAssets:
    kind: TokenizerKind
    vocab_size: int  # The model's, which may be padded past the tokenizer's.
    tokenizer_file: bytes = field(default=b"", repr=False)
    chat_template: str | None = field(default=None, repr=False)
    # What templates see by name, as in {"bos_token": "<s>"}.
    special_tokens: Mapping[str, str] = field(default_factory=dict, hash=False)
    # Tokens that a fine-tune appended to a SentencePiece model: text to id.
    added_tokens: Mapping[str, int] = field(default_factory=dict, hash=False)
    # Whether a plain prompt starts with the tokenizer's BOS, if it has one.
    add_bos: bool = True
    # Which runs of text between special tokens get SentencePiece's leading space. None: as the file says.
    space_prefix: SpacePrefix | None = None
    stop_ids: tuple[int, ...] = ()
    # The special tokens of a SentencePiece model after which whitespace is dropped.
    strip_after: tuple[str, ...] = ()

    def describe(self) -> dict[str, Any]:
        """The small part, as JSON for a manifest."""
        return {
            "kind": self.kind,
            "vocab_size": self.vocab_size,
            "has_chat_template": self.chat_template is not None,
            "special_tokens": dict(self.special_tokens),
            "added_tokens": dict(self.added_tokens),
            "add_bos": self.add_bos,
            "space_prefix": self.space_prefix,
            "stop_ids": list(self.stop_ids),
            "strip_after": list(self.strip_after),
        }

    def files(self) -> dict[str, bytes]:
        """The large part, by file name."""
        files = {}
        if name := _TOKENIZER_FILES[self.kind]:
            files[name] = self.tokenizer_file
        if self.chat_template is not None:
            files[_TEMPLATE_FILE] = self.chat_template.encode()
        return files

    @classmethod
    def restore(cls, description: Mapping[str, Any], files: Mapping[str, bytes]) -> "TextAssets":
        """The inverse of `describe` and `files`."""
        try:
            name = _TOKENIZER_FILES[description["kind"]]
            fields = dict(description)
            has_template = fields.pop("has_chat_template")
            return replace(
                read_record(cls, fields),
                tokenizer_file=bytes(files[name]) if name else b"",
                chat_template=str(files[_TEMPLATE_FILE], "utf-8") if has_template else None,
            )
        except (KeyError, TypeError, ValueError) as error:
            raise TorchchatError(
                f"The stored tokenizer is damaged or from another version of torchchat ({error!r}). "
                "Export the model again."
            ) from error
