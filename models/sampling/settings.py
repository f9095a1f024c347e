"""How a token is chosen."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from torchchat.models.errors import TorchchatError

NOT_FINITE = -1  # drawn instead of a token when a logit is NaN or infinite

# Below this, dividing logits by the temperature could overflow, and sampling is greedy in all but name.
GREEDY_BELOW = 1e-6


@dataclass(frozen=True)
class Sampling:
    """The last three fields are applied first, then the others in transformers' order.

    That is: repetition penalty, temperature, top-k, top-p, min-p.
    """

    temperature: float = 0.8
    top_k: int = 200
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    # As in OpenAI's API: taken from the logit of a token that the completion holds, once or for each time.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for flag, value, valid, allowed in (
            ("temperature", self.temperature, 0 <= self.temperature <= 1e6, "from 0 (greedy) to 1e6"),
            ("top-k", self.top_k, isinstance(self.top_k, int) and self.top_k >= 0, "a count, or 0 for all"),
            ("top-p", self.top_p, 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min-p", self.min_p, 0 <= self.min_p <= 1, "from 0 to 1"),
            ("repetition-penalty", self.repetition_penalty, 1e-6 <= self.repetition_penalty <= 1e6,
             "from 1e-6 to 1e6, where 1 is none"),
            ("presence-penalty", self.presence_penalty, abs(self.presence_penalty) <= 2, "from -2 to 2"),
            ("frequency-penalty", self.frequency_penalty, abs(self.frequency_penalty) <= 2, "from -2 to 2"),
            *(("logit-bias", each, abs(each) <= 100, "within ±100") for each in self.logit_bias.values()),
        ):  # fmt: skip
            if not valid:
                raise TorchchatError(f"--{flag} is {value}, but must be {allowed}.")

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @property
    def log_min_p(self) -> float:
        return math.log(self.min_p) if self.min_p else -math.inf


def noise_key(seed: int, sample: int) -> tuple[int, int]:
    """Two 31-bit words that stand for a seed and a sample's index."""
    digest = hashlib.sha256(f"{seed},{sample}".encode()).digest()
    return int.from_bytes(digest[:4]) >> 1, int.from_bytes(digest[4:8]) >> 1
