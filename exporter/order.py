"""What an export is asked for, and the steps that all routes share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import torch

from torchchat.exporter.output import replacing
from torchchat.models.errors import TorchchatError
from torchchat.models.machine.resources import available_memory, require_room
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.plan import Plan, describe, plan_source
from torchchat.quantize.recipe import Recipe

_CODE_AND_TEXT_BYTES = 50_000_000  # an allowance, for the check of disk space


@dataclass(frozen=True)
class Order:
    """A route's `settle` fills in a dtype or device of `fast`, and refuses what needs no model to be seen."""

    path: Path
    recipe: Recipe
    dynamic_shapes: bool = False
    context_length: int | None = None
    max_batch_size: int | None = None
    onnx_target: str | None = None

    def require_one_sequence(self, subject: str) -> None:
        if self.max_batch_size not in (None, 1):
            raise TorchchatError(
                f"{subject} takes one sequence a call, so a server's sequences take turns. "
                "Leave --max-batch-size out, or export a .so."
            )

    def first_plan(self, source: ModelSource, device: torch.device) -> Plan:
        """Spending a budget takes minutes, so it waits until what can be refused has been."""
        return plan_source(source, replace(self.recipe, budget=None), device, self.context_length)

    def final_plan(self, source: ModelSource, device: torch.device) -> Plan:
        return plan_source(source, self.recipe, device, self.context_length)

    @contextmanager
    def output(self, source: ModelSource, plan: Plan) -> Iterator[BinaryIO]:
        """The file to write, once there is memory and disk space for that plan."""
        largest = max(tensor.nbytes for tensor in plan.decoder(tuned=False).parameters())
        require_room(
            3 * largest, available_memory(), "memory to convert the largest matrix", "Close other programs."
        )
        size = describe(plan, source, self.recipe).weight_bytes + _CODE_AND_TEXT_BYTES
        with replacing(self.path, size) as file:
            yield file
