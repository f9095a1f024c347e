"""What the engine needs from anything that runs the decoder."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from torchchat.models.attention.cache import LayerCache, Placement
from torchchat.models.batch_sizes import SCORED_AT_ONCE
from torchchat.models.description import Description
from torchchat.models.errors import TorchchatError
from torchchat.models.machine.devices import current_device
from torchchat.models.sampling.row import Row
from torchchat.runner.backends.drawing import Drawer, HostDrawer

_SHORT_PROMPT = 8


class Backend(ABC):
    """Runs tokens at explicit positions in cache slots, so rewinding is passing a smaller position."""

    step_sizes: tuple[int, ...] = (1,)  # the rows of a decode step are padded to one of these
    rows_are_cheap = True  # whether a step of several rows costs less than as many steps of one
    warms_every_size = False  # whether the first step of each size pays one-time costs

    def __init__(self, description: Description, device: torch.device) -> None:
        self.description = description
        self.device = device
        self.sequential_prefill = False
        self.slots = 1
        self.cache: list[LayerCache] = []
        self.drawer: Drawer = HostDrawer(self.step)

    @property
    def usual_batch_size(self) -> int:
        return self.step_sizes[-1]

    @abstractmethod
    def chunk_size(self, remaining: int) -> int:
        """How many of the remaining prompt tokens the next pass takes."""

    @abstractmethod
    def run_chunk(self, tokens: Sequence[int], start: int, slot: int) -> Tensor:
        """One pass over tokens that are known to be in range. Gives hidden states, `[tokens, width]`."""

    @abstractmethod
    def run_head(self, hidden: Tensor) -> Tensor:
        """Hidden states to float32 logits."""

    @abstractmethod
    def run_step(self, tokens: Tensor, placement: Placement) -> Tensor:
        """int32 `[size, 1]` to float32 logits `[size, vocab_size]`, for a size in `step_sizes`."""

    @torch.inference_mode()
    def read(self, tokens: Sequence[int], start: int, slot: int = 0) -> Tensor:
        """Put the tokens at `start` and after. Returns float32 `[1, vocab_size]`, the last one's logits."""
        self._check(tokens, start, slot)
        if len(tokens) == 1:
            return self.step([Row(tokens[0], start, slot)])
        for hidden in self._passes(tokens, start, slot):
            last = hidden[-1:]
        return self._head_on_device(last)

    @torch.inference_mode()
    def fill(self, tokens: Sequence[int], start: int, slot: int) -> None:
        """As `read`, for a part of a prompt whose logits nobody wants."""
        self._check(tokens, start, slot)
        for _ in self._passes(tokens, start, slot):
            pass

    @torch.inference_mode()
    def score(self, tokens: Sequence[int], start: int = 0) -> Iterator[Tensor]:
        """Every token's logits in order, as float32 `[some tokens, vocab_size]`."""
        self._check(tokens, start, 0)
        if self.sequential_prefill:
            yield from (self.step([Row(token, start + index)]) for index, token in enumerate(tokens))
            return
        for hidden in self._passes(tokens, start, 0):
            yield from map(self._head_on_device, hidden.split(SCORED_AT_ONCE))

    def _head_on_device(self, hidden: Tensor) -> Tensor:
        with current_device(self.device):
            return self.run_head(hidden)

    def _passes(self, tokens: Sequence[int], start: int, slot: int) -> Iterator[Tensor]:
        done = 0
        while done < len(tokens):
            count = 1 if self.sequential_prefill else self.chunk_size(len(tokens) - done)
            with current_device(self.device):  # not held across the yield, where another model may run
                hidden = self.run_chunk(tokens[done : done + count], start + done, slot)
            yield hidden
            done += count

    @torch.inference_mode()
    def step(self, rows: Sequence[Row]) -> Tensor:
        """Feed the rows in one pass. Returns float32 `[rows, vocab_size]`."""
        self.check_rows(rows)
        with current_device(self.device):
            return self.run_rows(rows)

    def run_rows(self, rows: Sequence[Row]) -> Tensor:
        padding = [(0, -1, 0)] * (self.step_size(len(rows)) - len(rows))
        tokens, positions, slots = map(self.integers, zip(*[row[:3] for row in rows], *padding, strict=True))
        return self.run_step(tokens[:, None], Placement(positions[:, None], slots))[: len(rows)]

    def step_size(self, rows: int) -> int:
        return next(size for size in self.step_sizes if size >= rows)

    def integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.device, non_blocking=True)

    def check_rows(self, rows: Sequence[Row]) -> None:
        if not 1 <= len(rows) <= self.step_sizes[-1]:
            raise TorchchatError(f"A step takes 1 to {self.step_sizes[-1]} rows, not {len(rows)}.")
        for row in rows:
            self._check(row[:1], row.position, row.slot)

    def check_tokens(self, tokens: Sequence[int]) -> None:
        vocab_size = self.description.config.vocab_size
        if min(tokens) < 0 or max(tokens) >= vocab_size:
            raise TorchchatError(
                f"Token ids must be from 0 to {vocab_size - 1}, not {min(tokens)} to {max(tokens)}."
            )

    def _check(self, tokens: Sequence[int], start: int, slot: int) -> None:
        """Native code checks nothing."""
        context_length = self.description.context_length
        if not tokens or start < 0 or start + len(tokens) > context_length:
            raise TorchchatError(
                f"{len(tokens)} tokens from position {start} do not fit a context of {context_length} tokens."
            )
        if not 0 <= slot < self.slots:
            raise TorchchatError(f"The cache has slots 0 to {self.slots - 1}, and no slot {slot}.")
        self.check_tokens(tokens)

    @torch.inference_mode()
    def reserve(self, slots: int) -> None:
        """Replace the cache by an empty pool of that many slots."""
        held, config = self.description, self.description.config
        shape = (slots, config.kv_heads, held.context_length, config.head_dim)
        zeros = partial(torch.zeros, shape, dtype=getattr(torch, held.dtype), device=self.device)
        self.synchronize()
        # Each its own allocation: torch.compile would take views of one for a single tensor.
        pool = [LayerCache(zeros(), zeros()) for _ in range(config.layers)]
        self.slots = slots
        self.use_cache(pool)

    def use_cache(self, cache: list[LayerCache]) -> None:
        self.cache = cache

    @torch.inference_mode()
    def copy_prefix(self, source: int, target: int, tokens: int) -> None:
        for stored in chain.from_iterable(self.cache):
            stored[target, :, :tokens] = stored[source, :, :tokens]

    @torch.inference_mode()
    def warm_up(self, prompt_tokens: int, rows: int) -> None:
        """Pay the one-time costs of a prompt of that length, and of steps of up to that many rows."""
        # Each GPU kernel loads at its first launch. On a CPU, a short prompt takes the same paths.
        length = prompt_tokens if self.device.type == "cuda" else min(prompt_tokens, _SHORT_PROMPT)
        self.drawer.after_prompt(Row(0, 0), self.read([0] * length, 0)).draw()
        for size in self.step_sizes if self.warms_every_size else (1,):
            if size <= self.step_size(rows):
                count = min(size, self.description.context_length)
                self.drawer.start([Row(0, position) for position in range(count)], True).token(0)

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
