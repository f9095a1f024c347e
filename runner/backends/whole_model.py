"""The part that back ends share whose runtime takes the whole model, one sequence a call."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from torchchat.models.attention.cache import Placement
from torchchat.models.batch_sizes import LARGEST_BATCH_SIZE
from torchchat.models.sampling.row import Row
from torchchat.runner.backends.base import Backend


class WholeModelBackend(Backend):
    """Its passes give logits at once, and the rows of a step take turns."""

    step_sizes = tuple(range(1, LARGEST_BATCH_SIZE["cpu"] + 1))
    rows_are_cheap = False

    @property
    def usual_batch_size(self) -> int:
        return 1

    @abstractmethod
    def run_chunk(self, tokens: Sequence[int], start: int, slot: int) -> Tensor:
        """Gives float32 logits `[tokens, vocab_size]`, which the next call must not overwrite."""

    def run_head(self, hidden: Tensor) -> Tensor:
        return hidden

    def run_rows(self, rows: Sequence[Row]) -> Tensor:
        logits = [self.run_chunk([row.token], row.position, row.slot) for row in rows]
        return logits[0] if len(logits) == 1 else torch.cat(logits)

    def run_step(self, tokens: Tensor, placement: Placement) -> Tensor:
        columns = (each.flatten().tolist() for each in (tokens, *placement))
        return self.run_rows([Row(*fields) for fields in zip(*columns, strict=True)])
