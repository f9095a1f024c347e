"""The tokenizer of models with random weights: it needs no file and shows something for every id."""

from collections.abc import Sequence

from torchchat.models.text.assets import TextAssets
from torchchat.models.text.tokenizer import Tokenizer

_FILLER = b"abcdefghijklmnopqrstuvwxyz     "
_CHAT_TEMPLATE = (  # Tools are called in Qwen's format.
    "{% for tool in tools or () %}tool: {{ tool.function | tojson }}\n{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or () %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{% endfor %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def byte_assets(vocab_size: int) -> TextAssets:
    return TextAssets("bytes", vocab_size, chat_template=_CHAT_TEMPLATE, add_bos=False)


class ByteTokenizer(Tokenizer):
    """Ids below 256 are UTF-8 bytes. Each later id shows as a letter or a space."""

    def __init__(self, assets: TextAssets) -> None:
        self.size = max(256, assets.vocab_size)
        self.special_ids = {}

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        return list("".join(pieces).encode())

    def token_bytes(self, token_id: int) -> bytes:
        if not 0 <= token_id < self.size:
            return b""
        return bytes([token_id if token_id < 256 else _FILLER[token_id % len(_FILLER)]])
