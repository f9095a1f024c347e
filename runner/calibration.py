"""The text that a model is quantized on: the user's file, or what the model itself writes."""

import gc
import math
import os
from contextlib import suppress
from functools import cache, partial

import torch
from torch import Tensor

from torchchat.models.errors import TorchchatError
from torchchat.models.machine.devices import find_device, free_memory
from torchchat.models.machine.resources import require_room
from torchchat.models.progress import track
from torchchat.models.sampling.settings import Sampling
from torchchat.models.sources.source import ModelSource
from torchchat.models.sources.weights import weight_shapes
from torchchat.models.text.chat import encode_chat
from torchchat.models.text.tokenizer import Tokenizer, load_tokenizer
from torchchat.quantize.methods.calibrated import CalibratedSource, require_calibration_memory
from torchchat.quantize.methods.probe import random_tokens
from torchchat.quantize.recipe import Recipe
from torchchat.quantize.scheme import Scheme
from torchchat.runner.backends.eager import EagerBackend
from torchchat.runner.cli.prompt import read_prompt
from torchchat.runner.engine import Completion, Engine, Request
from torchchat.runner.evaluation.windows import cut_windows

_SAMPLES = {"cpu": 32, "cuda": 64}
_LENGTH = {"cpu": 128, "cuda": 256}
_CHAT_EVERY = 4  # samples, so that the template's tokens are calibrated too
_WRITER_DTYPES = {"cpu": "float32", "cuda": "bfloat16"}
_UNQUANTIZED_WRITER_WEIGHTS = {"cpu": 2e9, "cuda": 1e10}  # A larger model writes in int8, which is slower.


def with_calibration(source: ModelSource, recipe: Recipe) -> ModelSource:
    """The source, with text if `recipe` needs any. A file is read now, and the model writes when asked."""
    if (asked := recipe.calibration) is None:
        return source
    device, context_length = find_device(recipe.device or "fast"), source.config.context_length
    count, length = (
        asked.samples or _SAMPLES[device.type],
        asked.length or min(_LENGTH[device.type], context_length),
    )
    if length > context_length:
        raise TorchchatError(
            f"The calibration's length is {length}, and this model was made for {context_length}. Lower it."
        )
    require_calibration_memory(source, device, count * length)
    if asked.file is None:
        weight_bytes = _writer(source, device)[1]
        remedy = """Give text instead, as in "calibration": {"file": "my-text.txt"}."""
        require_room(
            weight_bytes, free_memory(device), f"memory on {device} to write calibration text", remedy
        )
        samples = cache(partial(write_samples, source, device, count, length, asked.seed or 0))
        return CalibratedSource(**vars(source), samples=samples, damping=asked.damping)
    windows = _read_windows(asked.file, load_tokenizer(source.text), length)
    if len(windows) < (asked.samples or 1):
        raise TorchchatError(
            f"The calibration file {asked.file} holds {len(windows)} samples of {length} tokens, not "
            f'{asked.samples or 1}. Give more text, or lower the calibration\'s "samples" or "length".'
        )
    chosen = torch.randperm(len(windows), generator=torch.Generator().manual_seed(asked.seed or 0))[:count]
    return CalibratedSource(**vars(source), samples=lambda: windows[chosen], damping=asked.damping)


def _read_windows(name: str, tokenizer: Tokenizer, length: int) -> Tensor:
    text = read_prompt(os.path.expanduser(name), "calibration")  # noqa: PTH111 (Path's may raise)
    windows = []
    with suppress(TorchchatError):  # The caller says what too short a text lacks.
        windows = [window for window in cut_windows(tokenizer, text, length) if len(window) == length]
    return torch.tensor(windows, dtype=torch.int32)


def _writer(source: ModelSource, device: torch.device) -> tuple[Recipe, int]:
    """How the model is held while it writes, and about how many bytes that takes."""
    weights, dtype = sum(map(math.prod, weight_shapes(source.config).values())), _WRITER_DTYPES[device.type]
    stored = Scheme(8, 0, symmetric=True) if weights > _UNQUANTIZED_WRITER_WEIGHTS[device.type] else None
    size = weights * (1 if stored else getattr(torch, dtype).itemsize)
    return Recipe(dtype, str(device), stored, stored, stored), size


def write_samples(source: ModelSource, device: torch.device, count: int, length: int, seed: int) -> Tensor:
    """int32 `[count, length]`, drawn from the model's own distribution after a random first token."""
    recipe = _writer(source, device)[0]
    samples = _write(Engine(EagerBackend(source, recipe, length), source.text), count, length, seed)
    gc.collect()  # What follows needs the writer's memory, perhaps in other processes.
    torch.cuda.empty_cache()
    return samples


def _write(engine: Engine, count: int, length: int, seed: int) -> Tensor:
    slots = engine.reserve(min(count, engine.backend.step_sizes[-1]))
    samples = {}
    for index, [first] in enumerate(
        random_tokens(engine.backend.description.config, count, 1, seed).tolist()
    ):
        prompt = _opening(engine, first, index % _CHAT_EVERY == 1, length)
        request = Request(prompt, length - len(prompt), Sampling(1.0, top_k=0), seed, index, ignore_eos=True)
        samples[engine.submit(request)] = prompt
    steps = track(
        iter(lambda: engine.idle, True), "Writing calibration text", math.ceil(count / slots) * length
    )
    for job, event in (outcome for _ in steps for outcome in engine.step()):
        if isinstance(event, TorchchatError):
            raise event
        if isinstance(event, Completion):
            samples[job] = samples[job] + event.token_ids
    return torch.tensor(list(samples.values()), dtype=torch.int32)


def _opening(engine: Engine, first: int, as_chat: bool, length: int) -> list[int]:
    if as_chat:
        message = {"role": "user", "content": f"Write about this: {engine.tokenizer.decode([first])}"}
        with suppress(TorchchatError):  # A model with no template, or one that wants more, writes plain text.
            if len(prompt := encode_chat(engine.text, engine.tokenizer, [message])) <= length // 2:
                return prompt
    return [*engine.tokenizer.prompt_prefix, first]
