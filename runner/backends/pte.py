"""Runs a .pte in ExecuTorch's Python runtime."""

import gc
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from torchchat.models.artifact.container import Artifact
from torchchat.models.artifact.payload import damaged
from torchchat.models.artifact.pte_runtime import bindings, require_executorch, silenced
from torchchat.models.attention.cache import LayerCache, cache_names
from torchchat.models.errors import TorchchatError
from torchchat.models.machine.devices import require_model_memory
from torchchat.runner.backends.whole_model import WholeModelBackend

_DYNAMIC_CHUNK = 256
_loaded: WeakSet["PteBackend"] = WeakSet()


class PteBackend(WholeModelBackend):
    """The program owns the cache of one sequence. Several slots take turns in it, from a pool."""

    @torch.inference_mode()
    def __init__(self, artifact: Artifact, device: str | None = None) -> None:
        require_executorch()
        if device not in (None, "fast", "cpu"):
            raise TorchchatError(f"{artifact.path} runs on a CPU, not on {device}. Use --device cpu.")
        manifest = artifact.manifest
        super().__init__(manifest.model, torch.device("cpu"))
        require_model_memory(self.device, manifest.model.weight_bytes, manifest.model.cache_bytes)
        self._artifact = artifact
        self._prefill_size = manifest.programs[1].tokens or 1
        self._methods: dict[str, Any] = {}
        with silenced():
            _follow_torch_threads()
            self._program = bindings()._load_program(f"/proc/self/fd/{artifact.file.fileno()}")
        _loaded.add(self)
        names = cache_names(manifest.model.config.layers)
        self._own = [self._method("forward").get_attribute(name).transpose(1, 2) for name in names]
        self.use_cache([])

    def _method(self, name: str) -> Any:
        """Loaded at its first use, as each packs the weights for itself."""
        if name not in self._methods:
            require_model_memory(self.device, self.description.weight_bytes, 0)
            try:
                with silenced():
                    self._methods[name] = self._program.load_method(name)
            except RuntimeError as error:
                raise damaged(self._artifact.path, f"cannot be loaded by ExecuTorch ({error})") from error
        return self._methods[name]

    def warm_up(self, prompt_tokens: int, rows: int) -> None:
        self.fill([0] * min(prompt_tokens, self._prefill_size), 0, 0)  # loads the method that it will take
        super().warm_up(prompt_tokens, rows)

    def use_cache(self, cache: list[LayerCache]) -> None:
        super().use_cache(cache if self.slots > 1 else list(map(LayerCache, self._own[::2], self._own[1::2])))
        self._held = 0, 0  # the program's cache has that slot's tokens up to that position

    def copy_prefix(self, source: int, target: int, tokens: int) -> None:
        super().copy_prefix(source, target, tokens)
        if self._held[0] == target:
            self._held = target, 0

    def chunk_size(self, remaining: int) -> int:
        if self._artifact.manifest.dynamic_shapes:
            return min(remaining, _DYNAMIC_CHUNK)
        return self._fixed_size(remaining)

    def _fixed_size(self, remaining: int) -> int:
        return self._prefill_size if remaining >= self._prefill_size and not self.sequential_prefill else 1

    def run_chunk(self, tokens: Sequence[int], start: int, slot: int) -> Tensor:
        """A dynamic `forward` gives only the last token's logits, which is all that `read` keeps."""
        whole = len(tokens) > 1 and not self._artifact.manifest.dynamic_shapes
        return self._run("prefill" if whole else "forward", tokens, start, slot)

    @torch.inference_mode()
    def score(self, tokens: Sequence[int], start: int = 0) -> Iterator[Tensor]:
        self._check(tokens, start, 0)
        done = 0
        while done < len(tokens):
            count = self._fixed_size(len(tokens) - done)
            yield self._run(
                "prefill" if count > 1 else "forward", tokens[done : done + count], start + done, 0
            )
            done += count

    def _run(self, method: str, tokens: Sequence[int], start: int, slot: int) -> Tensor:
        pooled = list(zip(self._own, chain.from_iterable(self.cache), strict=True)) if self.slots > 1 else []
        held, end = self._held[1] if self._held[0] == slot else 0, start + len(tokens)
        for own, pool in pooled if held < start else ():
            own[0, :, held:start] = pool[slot, :, held:start]
        (logits,) = self._method(method)([torch.tensor([list(tokens)]), torch.tensor([start])])
        for own, pool in pooled:
            pool[slot, :, start:end] = own[0, :, start:end]
        self._held = slot, max(held, end)
        result: Tensor = logits[0]
        return result


def _follow_torch_threads() -> None:
    """A process has one pool of threads, and loaded programs point to it."""
    wanted, current = torch.get_num_threads(), bindings()._threadpool_get_thread_count()
    if wanted == current:
        return
    gc.collect()  # A back end that was dropped is in a cycle with its drawer.
    if _loaded:
        raise TorchchatError(
            f"Another .pte is loaded with {current} threads, and a process has one pool of them. "
            f"Give threads={current}, or use another process."
        )
    bindings()._unsafe_reset_threadpool(wanted)
