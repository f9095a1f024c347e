"""What the engine is asked, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from torchchat.models.errors import TorchchatError
from torchchat.models.sampling.settings import Sampling


class Constraint(Protocol):
    """Which tokens one completion may go on with."""

    @property
    def finished(self) -> bool:
        """Whether nothing more can follow."""

    def allowed(self) -> NDArray[np.int32]:
        """Bit `i` of word `w` stands for token `32 * w + i`."""

    def accept(self, token: int) -> None:
        """Called with each token that is drawn, except one that ends the sequence."""


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int = 200
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    sample: int = 0  # samples of one seed differ by this index
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    reuse_prefix: bool = False  # skip the start of the prompt that the cache holds already
    logprobs: int | None = None  # report each token's, and those of this many likeliest ones
    constraint: Callable[[], Constraint] | None = None
    shown_specials: Sequence[int] = ()  # control tokens that are spelled out in the text
    reply: bool = False  # a text of its own, which lacks the space that SentencePiece starts one with


@dataclass(frozen=True)
class Logprob:
    """From the model's own distribution, before any sampling setting or constraint."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest first


@dataclass(frozen=True)
class Piece:
    """Text that is final, as soon as it is. With `logprobs`, each token brings one, perhaps of no text."""

    text: str
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True)
class Completion:
    """The last event. Its times include sampling and whatever the caller did with the pieces."""

    text: str
    token_ids: list[int]  # without an end-of-sequence token
    prompt_tokens: int
    finish_reason: Literal["stop", "length"]
    seed: int
    draws: int  # with an end-of-sequence token
    time_to_first_token_s: float
    decode_s: float
    passes: int = 0  # over the weights, after the prompt's
    cached_tokens: int = 0  # of the prompt, which were not read again

    @property
    def total_s(self) -> float:
        return self.time_to_first_token_s + self.decode_s

    @property
    def decode_tokens_per_s(self) -> float:
        return (self.draws - 1) / self.decode_s if self.draws > 1 else 0.0

    @property
    def tokens_per_pass(self) -> float:
        """Above 1 where drafts were accepted."""
        return (self.draws - 1) / self.passes if self.passes else 1.0


Event = Piece | Completion | TorchchatError
