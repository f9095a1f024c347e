"""The tensors through which the host and the GPU's sampler talk. Artifacts depend on this layout."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchchat.models.sampling.settings import Sampling


class SamplerState(NamedTuple):
    """One row for each sequence. A draw updates the last four, so that the next step needs no host."""

    real_settings: Tensor  # float32 [4]: temperature (0 is greedy), top-p, log min-p, repetition penalty
    integer_settings: Tensor  # int32 [3]: top-k, the noise key
    seen: Tensor  # int8 [vocab_size]
    tokens: Tensor  # int32 [1]: the token to feed next
    positions: Tensor  # int32 [1]: where it stands
    drawn: Tensor  # int32 [context_length]: each draw, at the position whose logits gave it

    @classmethod
    def empty(cls, vocab_size: int, context_length: int, device: torch.device) -> "SamplerState":
        def row(size: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(1, size, dtype=dtype, device=device)

        return cls(
            row(4, torch.float32), row(3), row(vocab_size, torch.int8), row(1), row(1), row(context_length)
        )

    def reset(self, prompt: Sequence[int], sampling: Sampling, key: tuple[int, int]) -> None:
        """Get ready to draw from the logits of the prompt's last token."""
        vocab_size = self.seen.shape[1]
        temperature = 0.0 if sampling.greedy else sampling.temperature
        top_k = 1 if sampling.greedy else min(sampling.top_k or vocab_size, vocab_size)
        reals = [temperature, sampling.top_p, sampling.log_min_p, sampling.repetition_penalty]
        self.real_settings.copy_(torch.tensor(reals))
        self.integer_settings.copy_(torch.tensor([top_k, *key], dtype=torch.int32))
        self.positions.copy_(torch.tensor([len(prompt) - 1], dtype=torch.int32))
        if sampling.repetition_penalty != 1:
            self.seen.copy_(torch.zeros(vocab_size, dtype=torch.int8).index_fill_(0, torch.tensor(prompt), 1))
