"""The tensors through which the host and the GPU's sampler talk. Artifacts depend on their layout."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchchat.models.alignment import round_up
from torchchat.models.sampling.row import Row

_WIDTHS = (4, 3, 1, 1, 1)  # real settings, integer settings, tokens, positions, slots


class SamplerState(NamedTuple):
    """One row for each token fed. A draw updates the last four, so that the next step needs no host."""

    real_settings: Tensor  # float32 [4]: temperature (0 is greedy), top-p, log min-p, repetition penalty
    integer_settings: Tensor  # int32 [3]: top-k, the noise key
    seen: Tensor  # int8 [vocab_size]
    tokens: Tensor  # int32 [1]: the token to feed next
    positions: Tensor  # int32 [1]: where it stands. -1 marks padding, which draws nothing
    drawn: Tensor  # int32 [context_length]: each draw, at the position whose logits gave it


class DeviceRows:
    """A step's rows on a device. Their small fields are views of one tensor, which one copy fills."""

    def __init__(self, size: int, vocab_size: int, context_length: int, device: torch.device) -> None:
        self._stride = round_up(size, 4)  # kernels take each field to start at a multiple of 16 bytes
        self._packed = torch.zeros(self._stride * sum(_WIDTHS), dtype=torch.int32, device=device)
        reals, integers, tokens, positions, slots = (field[:size] for field in self._fields(self._packed))
        seen = torch.zeros(size, vocab_size, dtype=torch.int8, device=device)
        # The GPU writes its draws straight to the host's memory, so reading one queues behind no kernel.
        drawn = torch.zeros(size, context_length, dtype=torch.int32, pin_memory=device.type == "cuda")
        self.state = SamplerState(reals.view(torch.float32), integers, seen, tokens, positions, drawn)
        self.slots = slots[:, 0]
        self._staged = torch.zeros(len(self._packed), dtype=torch.int32, device="cpu")
        self._staged_fields = [field.numpy() for field in self._fields(self._staged)]

    def _fields(self, packed: Tensor) -> list[Tensor]:
        return [part.view(self._stride, -1) for part in packed.split([self._stride * n for n in _WIDTHS])]

    def load(self, rows: Sequence[Row]) -> None:
        vocab_size = self.state.seen.shape[1]
        reals, integers, tokens, positions, slots = self._staged_fields
        reals = reals.view(np.float32)
        tokens[len(rows) :], positions[len(rows) :], slots[len(rows) :] = 0, -1, 0
        for index, row in enumerate(rows):
            sampling = row.sampling
            temperature = 0.0 if sampling.greedy else sampling.temperature
            top_k = 1 if sampling.greedy else min(sampling.top_k or vocab_size, vocab_size)
            reals[index] = temperature, sampling.top_p, sampling.log_min_p, sampling.repetition_penalty
            integers[index] = top_k, *row.key
            tokens[index], positions[index], slots[index] = row.token, row.position, row.slot
            if row.seen is not None:
                self.state.seen[index].copy_(torch.from_numpy(row.seen.view(np.int8)), non_blocking=True)
        # From pageable memory, the copy has read its source when it returns.
        self._packed.copy_(self._staged, non_blocking=True)
