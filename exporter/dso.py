"""Exports a model as one self-contained shared library."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from torchchat.exporter.output import replacing
from torchchat.exporter.pool import compile_programs, require_toolchain
from torchchat.exporter.programs import list_programs
from torchchat.models.artifact.container import CLOSING_MARK, front_matter
from torchchat.models.artifact.manifest import Manifest
from torchchat.models.artifact.target import host_target
from torchchat.models.compiling.chaining import chained_kernel_prefix
from torchchat.models.machine.devices import find_device
from torchchat.models.machine.resources import available_memory, require_room
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.plan import describe, plan_source
from torchchat.quantize.recipe import Recipe
from torchchat.quantize.weights import stored_tensors

_CODE_AND_TEXT_BYTES = 50_000_000  # an allowance, for the check of disk space


def export_dso(
    source: ModelSource,
    recipe: Recipe,
    path: Path,
    *,
    dynamic_shapes: bool = False,
    context_length: int | None = None,
    max_batch_size: int | None = None,
) -> Manifest:
    """`recipe` has been through `resolve_settings`."""
    device = find_device(recipe.device or "fast")
    # Spending a budget takes minutes, so it waits until what can be refused has been.
    plan = plan_source(source, replace(recipe, budget=None), device, context_length)
    programs = list_programs(plan, dynamic_shapes, max_batch_size)
    description = describe(plan, source, recipe)
    largest = max(tensor.nbytes for tensor in plan.decoder(tuned=False).parameters())
    require_room(
        3 * largest, available_memory(), "memory to convert the largest matrix", "Close other programs."
    )

    with replacing(path, description.weight_bytes + _CODE_AND_TEXT_BYTES) as file, torch.inference_mode():
        if recipe.budget:
            require_toolchain(device)
            plan = plan_source(source, recipe, device, context_length)
            programs = list_programs(plan, dynamic_shapes, max_batch_size)
            description = describe(plan, source, recipe)
        manifest = Manifest(
            description, source.text.describe(), host_target(device), programs, chained_kernel_prefix(device)
        )
        compiled = compile_programs(plan, manifest.target, device, programs)
        stock = compiled.pop(programs[0])
        libraries = {program.file: result.library for program, result in compiled.items()}
        start = file.write(front_matter(stock.library, manifest, source.text, libraries, stock.tail_size))
        offsets = {
            constant.name.removeprefix("decoder."): start + constant.offset for constant in stock.constants
        }
        _write_tensors(file, offsets, stored_tensors(plan.decoder(tuned=False), source, device))
        file.seek(start + stock.tail_size - len(CLOSING_MARK))
        file.write(CLOSING_MARK)
    return manifest


def _write_tensors(file: BinaryIO, offsets: Mapping[str, int], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Writes one tensor while the next is made. What is never written, the cache, stays a hole."""

    def write(offset: int, tensor: Tensor) -> None:
        file.seek(offset)
        file.write(tensor.view(torch.uint8).numpy().data)

    with ThreadPoolExecutor(2) as pool:
        writing = syncing = pool.submit(file.flush)
        for name, tensor in tensors:
            on_host = tensor.cpu()
            writing.result()
            writing = pool.submit(write, offsets[name], on_host)
            if syncing.done():  # keeps the disk busy, where the final sync would have it all to do
                syncing.result()
                syncing = pool.submit(os.fdatasync, file.fileno())
        writing.result()
        syncing.result()
