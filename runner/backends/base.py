"""What the engine needs from anything that runs the decoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from torchchat.models.description import Description
from torchchat.models.errors import TorchchatError
from torchchat.models.machine.devices import current_device
from torchchat.models.sampling.settings import Sampling
from torchchat.runner.backends.drawing import Drawer, HostDrawer

_SHORT_PROMPT = 8


class Backend(ABC):
    """Runs tokens at explicit positions, so rewinding is passing a smaller one."""

    def __init__(self, description: Description, device: torch.device) -> None:
        self.description = description
        self.device = device
        self.sequential_prefill = False
        self.drawer: Drawer = HostDrawer(description.config.vocab_size)

    @abstractmethod
    def chunk_size(self, remaining: int) -> int:
        """How many of the remaining prompt tokens the next pass takes."""

    @abstractmethod
    def run_chunk(self, tokens: Sequence[int], start: int, want_logits: bool) -> Tensor | None:
        """One pass over tokens that are known to be in range."""

    @torch.inference_mode()
    def read(self, tokens: Sequence[int], start: int) -> Tensor:
        """Put the tokens at `start` and after. Returns float32 `[1, vocab_size]`, the last one's logits."""
        vocab_size, context_length = self.description.config.vocab_size, self.description.context_length
        if not tokens or start < 0 or start + len(tokens) > context_length:
            raise TorchchatError(
                f"{len(tokens)} tokens from position {start} do not fit a context of {context_length} tokens."
            )
        if min(tokens) < 0 or max(tokens) >= vocab_size:
            raise TorchchatError(
                f"Token ids must be from 0 to {vocab_size - 1}, not {min(tokens)} to {max(tokens)}."
            )
        done, logits = 0, None
        with current_device(self.device):
            while done < len(tokens):
                count = 1 if self.sequential_prefill else self.chunk_size(len(tokens) - done)
                logits = self.run_chunk(
                    tokens[done : done + count], start + done, done + count == len(tokens)
                )
                done += count
        assert logits is not None
        return logits

    @torch.inference_mode()
    def begin(self, prompt: Sequence[int], sampling: Sampling, key: tuple[int, int]) -> None:
        """Read a prompt and start the first draw. `drawer` gives the tokens."""
        self.drawer.begin(self.read, prompt, sampling, key)

    def warm_up(self, prompt_tokens: int) -> None:
        """Pay the one-time costs of a prompt of that length, and of decoding."""
        # Each GPU kernel loads at its first launch. On a CPU, a short prompt takes the same paths.
        self.read(
            [0] * (prompt_tokens if self.device.type == "cuda" else min(prompt_tokens, _SHORT_PROMPT)), 0
        )
        self.begin([0], Sampling(), (0, 0))
        self.drawer.advance(self.read)
        self.drawer.take()
        self.drawer.take()

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
