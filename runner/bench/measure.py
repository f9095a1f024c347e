"""Runs the experiment through the engine, as `generate` would: sampled, and turned into text."""

import random
import time
from collections.abc import Callable, Sequence
from statistics import median

import torch

from torchchat.models.progress import track
from torchchat.runner.api import Model
from torchchat.runner.backends.aoti.dso import DsoBackend
from torchchat.runner.bench.baseline import Baseline
from torchchat.runner.bench.experiment import plan_experiment
from torchchat.runner.bench.machine import hardware, versions
from torchchat.runner.bench.memory import AnonymousPeak, driver_memory, read_bandwidth
from torchchat.runner.bench.report import FORMAT_VERSION, Decode, Prefill, Report
from torchchat.runner.engine import Completion

Run = tuple[int, int]  # tokens of prompt, and new ones


def benchmark(
    load: Callable[[], Model],
    prompt_tokens: Sequence[int] = (),
    depths: Sequence[int] = (),
    new_tokens: int | None = None,
    repeats: int = 5,
    baseline: Baseline | None = None,
) -> Report:
    """`load` is called here so that its memory counts. Another experiment's `baseline` is refused early."""
    # Memory is watched over an untimed round, as the watcher would slow a timed one.
    with AnonymousPeak() as peak:
        model = load()
        backend, held = model.engine.backend, model.description
        experiment = plan_experiment(model, prompt_tokens, depths, new_tokens)
        if baseline:
            baseline.require_same(experiment)
        new_tokens = experiment["new_tokens"]
        runs = [(length, 1) for length in experiment["prompt_tokens"]]
        runs += [(depth + 1, new_tokens) for depth in experiment["depths"]]
        warm_up_s = sum(model.warm_up(model.request(_prompt(model, length))) for length, _ in runs)
        for run in track(runs, "Warming up"):
            _complete(model, run)

    # Rounds take every run in turn, so that a busy moment costs each of them one repeat at most.
    timed: dict[Run, list[Completion]] = {run: [] for run in runs}
    for run in track(runs * repeats, "Measuring"):
        timed[run].append(_complete(model, run))
    peak_bytes = driver_memory(backend.device) if backend.device.type == "cuda" else peak.bytes
    plain = _plain_callable_rate(backend, new_tokens, repeats) if isinstance(backend, DsoBackend) else None
    bandwidth = read_bandwidth(backend.device)  # last, so that its buffer is in no peak

    def prefill(length: int) -> Prefill:
        seconds = median(each.time_to_first_token_s for each in timed[length, 1])
        return Prefill(prompt_tokens=length, time_to_first_token_s=seconds, tokens_per_s=length / seconds)

    def decode(depth: int) -> Decode:
        rate = median(each.decode_tokens_per_s for each in timed[depth + 1, new_tokens])
        step_bytes = held.bytes_read_per_token(depth + 1 + new_tokens // 2)
        per_pass = median(each.tokens_per_pass for each in timed[depth + 1, new_tokens])
        share = rate / per_pass * step_bytes / bandwidth
        return Decode(depth=depth, tokens_per_s=rate, tokens_per_pass=per_pass, bandwidth_share=share)

    return Report(
        format_version=FORMAT_VERSION,
        experiment=experiment,
        hardware=hardware(backend.device),
        versions=versions(backend.device),
        repeats=repeats,
        prefill=[prefill(length) for length in experiment["prompt_tokens"]],
        decode=[decode(depth) for depth in experiment["depths"]],
        plain_callable_tokens_per_s=plain,
        load_s=model.load_s,
        warm_up_s=warm_up_s,
        peak_memory_bytes=peak_bytes,
        weight_bytes=held.weight_bytes,
        cache_bytes=held.cache_bytes,
        read_bytes_per_s=bandwidth,
    )


def _prompt(model: Model, length: int) -> list[int]:
    return random.Random(0).choices(range(model.description.config.vocab_size), k=length)


def _complete(model: Model, run: Run) -> Completion:
    return model.generate(_prompt(model, run[0]), max_new_tokens=run[1], seed=0, ignore_eos=True)


@torch.inference_mode()
def _plain_callable_rate(backend: DsoBackend, count: int, repeats: int) -> float:
    """What stock PyTorch gets from the file: a token a call, with no sampling and no CUDA graph."""
    token = torch.zeros(1, 1, dtype=torch.int32, device=backend.device)
    positions = [torch.tensor([index], dtype=torch.int32, device=backend.device) for index in range(count)]
    rates = []
    for _ in range(1 + repeats):
        backend.synchronize()
        started = time.perf_counter()
        for position in positions:
            backend.stock.plain_callable(token, position)
        backend.synchronize()
        rates.append(count / (time.perf_counter() - started))
    return median(rates[1:])
