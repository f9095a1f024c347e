"""Runs a .onnx in ONNX Runtime, with each slot of the cache bound as both input and output."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from torchchat.models.artifact.container import Artifact
from torchchat.models.attention.cache import LayerCache
from torchchat.models.errors import TorchchatError
from torchchat.models.machine.devices import find_device, require_model_memory
from torchchat.runner.backends.host_memory import use_huge_pages
from torchchat.runner.backends.whole_model import WholeModelBackend

_CHUNK = 256  # tokens of a prompt, each of which gives a row of logits
_HUGE_PAGE = 2 << 20
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


class OnnxBackend(WholeModelBackend):
    def __init__(self, artifact: Artifact, device_asked: str | None) -> None:
        artifact.route.require("onnxruntime")
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the library starts
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # in case the caller had started it
        description = artifact.manifest.model
        super().__init__(description, _device(artifact, device_asked, onnxruntime.get_available_providers()))
        require_model_memory(self.device, description.weight_bytes, description.cache_bytes)
        self.program = artifact.manifest.programs[0]
        with artifact.file, _huge_pages_for_new_memory() if self.device.type == "cpu" else nullcontext():
            self.session = _open_session(artifact, self.device, session_options(onnxruntime.SessionOptions()))
        self.reserve(1)

    def use_cache(self, cache: list[LayerCache]) -> None:
        super().use_cache(cache)
        self.bindings = [self.session.io_binding() for _ in range(self.slots)]
        names = self.program.inputs[2:], self.program.outputs[1:]
        for past, present, pool in zip(*names, chain.from_iterable(cache), strict=True):
            for binding, slot in zip(self.bindings, pool.split(1), strict=True):
                binding.bind_input(past, *_buffer(slot))
                binding.bind_output(present, *_buffer(slot))

    def chunk_size(self, remaining: int) -> int:
        return min(remaining, self.program.tokens or _CHUNK)

    def run_chunk(self, tokens: Sequence[int], start: int, slot: int) -> Tensor:
        binding = self.bindings[slot]
        ids, positions = np.array([tokens], np.int32), np.arange(start, start + len(tokens), dtype=np.int32)
        shape = 1, len(tokens), self.description.config.vocab_size
        logits = torch.empty(shape, dtype=torch.float32, device=self.device)
        binding.bind_cpu_input("tokens", ids)
        binding.bind_cpu_input("input_pos", positions)
        binding.bind_output("logits", *_buffer(logits))
        self.synchronize()  # the runtime has a stream of its own
        self.session.run_with_iobinding(binding)
        return logits[0]


def _buffer(tensor: Tensor) -> tuple[object, ...]:
    dtype = np.float16 if tensor.dtype == torch.float16 else np.float32
    return tensor.device.type, tensor.device.index or 0, dtype, tuple(tensor.shape), tensor.data_ptr()


def _device(artifact: Artifact, asked: str | None, providers: Sequence[str]) -> torch.device:
    built = artifact.manifest.target.device_type
    name = built if asked in (None, "fast") else str(asked)
    if (asked_type := name.partition(":")[0]) != built:
        raise TorchchatError(
            f"{artifact.path} was exported for {built}, but {name} was asked for. "
            f"Use --device {built}, or export it again with --device {asked_type}."
        )
    if _PROVIDERS[built] not in providers:
        raise TorchchatError(
            f"{artifact.path} was exported for {built}, and this ONNX Runtime has no {_PROVIDERS[built]}. "
            "Install onnxruntime-gpu in place of onnxruntime, or export it again with --device cpu."
        )
    return find_device(name)


@contextmanager
def _huge_pages_for_new_memory() -> Iterator[None]:
    """The runtime does not say where it packs the weights: they are what the process gains while loading."""

    def regions() -> set[str]:
        mapped = psutil.Process().memory_maps(grouped=False) if psutil.LINUX else ()
        return {each.addr for each in mapped if each.anonymous > max(0.9 * each.size, _HUGE_PAGE)}

    before = regions()
    yield
    for region in regions() - before:
        start, end = (int(address, 16) for address in region.split("-"))
        use_huge_pages(
            [torch.frombuffer((ctypes.c_char * (end - start)).from_address(start), dtype=torch.uint8)]
        )


def session_options(options: Any) -> Any:
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised as well
    # Its threads would go on spinning after a call, on the cores that torch's need next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _open_session(artifact: Artifact, device: torch.device, options: Any) -> Any:
    """ONNX Runtime itself refuses external data that lies outside the model's folder."""
    from onnxruntime import InferenceSession

    provider = _PROVIDERS[device.type], {} if device.index is None else {"device_id": device.index}
    try:
        session = InferenceSession(artifact.path.resolve(), options, [provider], enable_fallback=False)
    except Exception as error:  # its errors have no base of their own
        raise TorchchatError(
            f"ONNX Runtime cannot load {artifact.path}: {error}\nUpgrade it, or export the model again."
        ) from error
    if provider[0] not in session.get_providers():
        raise TorchchatError(f"ONNX Runtime could not start its {provider[0]}. Check its CUDA libraries.")
    if not os.path.samestat(os.fstat(artifact.file.fileno()), artifact.path.stat()):
        raise TorchchatError(f"{artifact.path} was replaced while it loaded. Run the command again.")
    return session
