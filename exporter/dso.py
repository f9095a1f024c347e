"""Exports a model as one self-contained shared library."""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import BinaryIO

import torch
from torch import Tensor

from torchchat.exporter.order import Order
from torchchat.exporter.pool import compile_programs, require_toolchain
from torchchat.exporter.programs import list_programs
from torchchat.models.artifact.library import CLOSING_MARK, front_matter
from torchchat.models.artifact.manifest import Manifest
from torchchat.models.artifact.payload import pack_payload
from torchchat.models.artifact.target import host_target
from torchchat.models.compiling.chaining import chained_kernel_prefix
from torchchat.models.machine.devices import find_device
from torchchat.models.sources.source import ModelSource
from torchchat.quantize.plan import describe
from torchchat.quantize.recipe import canonical_dtype
from torchchat.quantize.weights import stored_tensors

# Writes what surrounds the library: it moves the file to the library's start, and resumes at its end.
Wrapping = Callable[[BinaryIO, Manifest], AbstractContextManager[object]]


def settle(order: Order) -> Order:
    find_device(order.recipe.device or "fast")
    return replace(order, recipe=replace(order.recipe, dtype=canonical_dtype(order.recipe.dtype or "fast")))


def export(source: ModelSource, order: Order, wrapping: Wrapping = lambda *_: nullcontext()) -> Manifest:
    device = find_device(order.recipe.device or "fast")
    plan = order.first_plan(source, device)
    programs = list_programs(plan, order.dynamic_shapes, order.max_batch_size)
    with order.output(source, plan) as file, torch.inference_mode():
        if order.recipe.budget:
            require_toolchain(device)
            plan = order.final_plan(source, device)
            programs = list_programs(plan, order.dynamic_shapes, order.max_batch_size)
        description, target = describe(plan, source, order.recipe), host_target(device)
        manifest = Manifest(
            description, source.text.describe(), target, programs, chained_kernel_prefix(device)
        )
        compiled = compile_programs(plan, target, device, programs)
        stock = compiled.pop(programs[0])
        libraries = {program.file: result.library for program, result in compiled.items()}
        with wrapping(file, manifest):
            file.write(
                front_matter(stock.library, pack_payload(manifest, source.text, libraries), stock.tail_size)
            )
            start = file.tell()
            offsets = {each.name.removeprefix("decoder."): start + each.offset for each in stock.constants}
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
