"""Decoding on a GPU: a whole step, sampling included, is one CUDA graph that feeds itself."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchchat.models.attention.cache import Placement
from torchchat.models.sampling.row import Row
from torchchat.models.sampling.state import DeviceRows, SamplerState
from torchchat.runner.backends.aoti.cuda_graph import capture
from torchchat.runner.backends.drawing import Step

if TYPE_CHECKING:
    from torchchat.runner.backends.base import Backend

Sample = Callable[[Tensor, SamplerState], object]


class _DeviceStep:
    def __init__(
        self, logits: Tensor, state: SamplerState, positions: list[int], sample: Sample | None
    ) -> None:
        """`sample` is None if the draw has been started."""
        self.logits, self._state, self._positions, self._sample = logits, state, positions, sample
        if sample is None:
            self._mark_drawn()

    def draw(self) -> None:
        if self._sample is not None:
            with torch.cuda.device(self.logits.device):
                self._sample(self.logits, self._state)
            self._sample = None
            self._mark_drawn()

    def _mark_drawn(self) -> None:
        self._drawn = torch.cuda.current_stream(self.logits.device).record_event()
        self._tokens: list[int] = []

    def token(self, row: int) -> int:
        if not self._tokens:
            self._drawn.synchronize()
            self._tokens = self._state.drawn.numpy()[range(len(self._positions)), self._positions].tolist()
        return self._tokens[row]


class GraphDrawer:
    """Graphs hold addresses, so a drawer serves one cache."""

    lookahead = 2  # the GPU has work queued while the host handles a token

    def __init__(self, backend: "Backend", sample: Sample, chained_prefix: str | None) -> None:
        self._backend, self._sample, self._chained_prefix = backend, sample, chained_prefix
        description = backend.description
        room = partial(
            DeviceRows,
            vocab_size=description.config.vocab_size,
            context_length=description.context_length,
            device=backend.device,
        )
        self._room = cache(room)
        self._prompt_room = room(1)  # a prompt may end while steps are queued
        self._graphs: dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def after_prompt(self, row: Row, logits: Tensor) -> Step:
        self._prompt_room.load([row])
        return _DeviceStep(logits, self._prompt_room.state, [row.position], self._sample)

    def start(self, rows: Sequence[Row], draw_at_once: bool) -> Step:
        self._backend.check_rows(rows)
        self._kind = size, _ = self._backend.step_size(len(rows)), draw_at_once
        if self._kind not in self._graphs:
            self._room(size).load(rows)  # capturing runs the step once, which writes what the replay will
            self._graphs[self._kind] = self._capture(size, draw_at_once)
        self._room(size).load(rows)
        return self._replay([row.position for row in rows])

    def repeat(self) -> Step:
        assert max(self._positions) + 1 < self._backend.description.context_length
        return self._replay([position + 1 for position in self._positions])

    def _replay(self, positions: list[int]) -> Step:
        self._positions = positions
        size, draws = self._kind
        graph, logits = self._graphs[self._kind]
        graph.replay()
        return _DeviceStep(logits, self._room(size).state, positions, None if draws else self._sample)

    def _capture(self, size: int, draws: bool) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        room, outputs = self._room(size), []
        state = room.state

        def run() -> None:
            outputs.append(self._backend.run_step(state.tokens, Placement(state.positions, room.slots)))
            if draws:
                self._sample(outputs[-1], state)

        return capture(run, self._backend.device, self._chained_prefix, size), outputs[-1]
