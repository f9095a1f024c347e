"""SentencePiece's `tokenizer.model`, as Llama 2 has."""

from collections.abc import Sequence

from sentencepiece import SentencePieceProcessor

from torchchat.models.errors import TorchchatError
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.tokenizer import Tokenizer

# Protobuf merges an appended message into the first. This one turns off add_dummy_prefix and
# remove_extra_whitespaces (fields 3 and 4) in normalizer_spec (field 3); the library has no setter.
_KEEP_SPACES = bytes.fromhex("1a04 1800 2000")


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, assets: TextAssets) -> None:
        model = self._model = SentencePieceProcessor()
        try:
            model.LoadFromSerializedProto(
                assets.tokenizer_file + (_KEEP_SPACES if assets.space_prefix else b"")
            )
        except (RuntimeError, ValueError, OSError) as error:
            raise TorchchatError(
                "The tokenizer is not a SentencePiece model, tiktoken ranks or a tokenizer.json. "
                "Download it again, or name another with --tokenizer-path."
            ) from error
        self._pieces: int = model.GetPieceSize()
        self._space_prefix = assets.space_prefix
        self._strip_after = assets.strip_after
        if assets.space_prefix is None:
            self.strips_leading_space = model.Normalize("a").startswith("▁")
        else:
            self.strips_leading_space = assets.space_prefix != "never"

        controls = [i for i in range(self._pieces) if model.IsControl(i) or model.IsUnknown(i)]
        self.special_ids = {model.IdToPiece(i): i for i in controls} | dict(assets.added_tokens)
        self._hidden = set(self.special_ids.values())
        # The library finds a user-defined piece, such as Gemma's <end_of_turn>, in any text.
        self._spelled_out = {
            i: [model.PieceToId(character) for character in spelling]
            for spelling, i in assets.added_tokens.items()
            if i != model.unk_id()
        }
        self.size = max(self._pieces, max(self._hidden, default=0) + 1)
        bos = self.special_ids.get(assets.special_tokens.get("bos_token", ""), model.bos_id())
        self.prompt_prefix = (bos,) if assets.add_bos and bos >= 0 else ()
        self.end_ids = (model.eos_id(),) if model.eos_id() >= 0 else ()

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        ids = []
        for index, piece in enumerate(pieces):
            if index % 2:
                ids.append(self.special_ids[piece])
            elif piece := piece.lstrip() if index and pieces[index - 1] in self._strip_after else piece:
                prefixed = self._space_prefix == "always" or (self._space_prefix == "first" and index == 0)
                for i in self._model.EncodeAsIds(" " + piece.removeprefix(" ") if prefixed else piece):
                    ids += self._spelled_out.get(i, [i])
        return ids

    def token_bytes(self, token_id: int) -> bytes:
        if not 0 <= token_id < self._pieces or token_id in self._hidden:
            return b""
        piece: str = self._model.IdToPiece(token_id)
        if self._model.IsByte(token_id):  # Spelled <0xE6>.
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()
