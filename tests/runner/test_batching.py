"""Many sequences in the one engine: each gets the text that it would get alone."""

import random
from collections import defaultdict

import numpy as np
import pytest
import torch

from tests.references import some_tokens, transformers_logits
from torchchat.models.errors import TorchchatError
from torchchat.models.sampling.settings import Sampling
from torchchat.runner.api import load
from torchchat.runner.engine import Completion, Request, checks, loop, slots


class OnlyEven:
    """Allows even tokens, and is finished after five."""

    def __init__(self):
        self.count = 0

    def allowed(self):
        return np.full(16, 0x55555550, dtype=np.int32)

    def accept(self, token):
        self.count += 1

    @property
    def finished(self):
        return self.count == 5


def run_all(engine, events=None):
    events = defaultdict(list) if events is None else events
    while not engine.idle:
        for job, event in engine.step():
            events[job].append(event)
    return events


def mixed_requests(count):
    choose = random.Random(0)
    samplings = [
        Sampling(),
        Sampling(temperature=0),
        Sampling(top_k=0, repetition_penalty=1.4),
        Sampling(frequency_penalty=1.0, logit_bias={9: 5.0, 2: 3.0}),
    ]
    return [
        Request(
            prompt=some_tokens(30)[: choose.randrange(30)] + some_tokens(1 + seed % 20),
            max_new_tokens=choose.randrange(1, 40),
            sampling=choose.choice(samplings),
            seed=seed,
            reuse_prefix=True,
            logprobs=choose.choice([None, None, 2]),
            constraint=OnlyEven if seed % 7 == 3 else None,
        )
        for seed in range(count)
    ]


@pytest.mark.parametrize("speculate", ["off", "lookup"])
def test_requests_that_come_and_go_get_their_own_text(loaded, speculate, monkeypatch):
    monkeypatch.setattr(loop, "_PROMPT_BUDGET", defaultdict(lambda: (40, 12)))
    requests, alone = mixed_requests(24), loaded(speculate="off").engine
    engine, events, jobs = loaded(speculate=speculate).engine, defaultdict(list), []
    assert engine.reserve(5) == 5
    for index, request in enumerate(requests):
        jobs.append(engine.submit(request))
        for job, event in [event for _ in range(index % 3) for event in engine.step()]:
            events[job].append(event)
        if index % 6 == 5:
            engine.cancel(jobs[index - 2])
            events[jobs[index - 2]].append("cancelled")
        assert engine.running <= 5
    run_all(engine, events)
    for job, request in zip(jobs, requests, strict=True):
        *pieces, last = events[job]
        if last != "cancelled":
            *_, expected = alone.generate(request)
            assert (last.token_ids, last.finish_reason) == (expected.token_ids, expected.finish_reason)
            assert "".join(piece.text for piece in pieces) == expected.text
    assert sum(events[job][-1].cached_tokens for job in jobs if events[job][-1] != "cancelled") > 100


def test_a_shared_prefix_is_read_once_even_while_its_first_user_runs(loaded):
    engine, prefix = loaded().engine, some_tokens(40)
    engine.reserve(2)
    jobs = [engine.submit(Request([*prefix, end], 9, seed=1, reuse_prefix=True)) for end in (5, 6, 5)]
    unshared = engine.submit(Request([*prefix, 5], 9, seed=1))
    events = run_all(engine)
    assert [events[job][-1].cached_tokens for job in (*jobs, unshared)] == [0, 40, 40, 0]
    assert events[jobs[0]][-1].token_ids == events[jobs[2]][-1].token_ids == events[unshared][-1].token_ids


def test_conversations_that_share_a_system_prompt_keep_their_own_turns(tiny_folder, monkeypatch):
    monkeypatch.setattr(slots, "_SMALL_LOSS", 4)
    engine = load(tiny_folder, device="cpu").engine
    engine.reserve(2)
    prompts = [some_tokens(30) + [own] * length for length in (12, 16) for own in (5, 6)]
    completions = [list(engine.generate(Request(prompt, 1, reuse_prefix=True)))[-1] for prompt in prompts]
    assert [each.cached_tokens for each in completions] == [0, 30, 42, 42]


def test_a_long_prompt_is_read_between_the_steps_of_others(tiny_folder, monkeypatch):
    monkeypatch.setattr(loop, "_PROMPT_BUDGET", {"cpu": (64, 10)})
    engine = load(tiny_folder, device="cpu", speculate="off").engine
    engine.reserve(2)
    short = engine.submit(Request([5], ignore_eos=True, logprobs=0))
    engine.step()
    long = engine.submit(Request(some_tokens(45), logprobs=0))
    assert [[job for job, _ in engine.step()] for _ in range(5)] == [[short]] * 4 + [[long, short, long]]


def test_a_constraint_bounds_the_tokens_and_ends_the_text(loaded):
    *_, completion = loaded().engine.generate(Request([5], seed=0, constraint=OnlyEven))
    assert [token % 2 for token in completion.token_ids] == [0] * 5
    assert completion.finish_reason == "stop"


def test_logprobs_are_transformers_whatever_the_settings(loaded, tiny_folder):
    sampling = Sampling(temperature=2, logit_bias={9: 8.0})
    request = Request(some_tokens(5), 12, sampling, seed=0, ignore_eos=True, logprobs=3)
    *pieces, completion = loaded(speculate="lookup").engine.generate(request)
    expected = transformers_logits(tiny_folder, some_tokens(5) + completion.token_ids)[4:-1].log_softmax(-1)
    entries = [entry for piece in pieces for entry in piece.logprobs]
    assert [entry.token for entry in entries] == completion.token_ids
    for entry, row in zip(entries, expected, strict=True):
        assert entry.logprob == pytest.approx(float(row[entry.token]), abs=1e-4)
        assert [token for token, _ in entry.top] == row.topk(3).indices.tolist()


def test_openais_penalties_count_the_completion_alone(loaded, tiny_folder):
    prompt = [9, 9, 8]
    options = {"logit_bias": {8: 6.0, 9: 7.0}, "presence_penalty": 0.5, "frequency_penalty": 0.75}
    tokens = loaded().generate(prompt, max_new_tokens=20, temperature=0, ignore_eos=True, **options).token_ids
    logits = transformers_logits(tiny_folder, prompt + tokens)[2:-1]
    logits[:, [8, 9]] += torch.tensor([6.0, 7.0])
    for index, row in enumerate(logits):
        counts = torch.tensor(tokens[:index], dtype=torch.long).bincount(minlength=512)
        assert tokens[index] == (row - 0.5 * (counts > 0) - 0.75 * counts).argmax()
    assert 2 < tokens.count(9) < 20


def test_an_overflow_ends_its_own_job_alone(tiny_folder):
    engine = load(tiny_folder, device="cpu").engine
    engine.backend.decoder.embedding.values[77] = torch.nan
    engine.reserve(2)
    jobs = [engine.submit(Request([5, token], 9, Sampling(temperature=0))) for token in (77, 6, 7)]
    events = run_all(engine)
    assert [type(events[job][-1]) for job in jobs] == [TorchchatError, Completion, Completion]


@pytest.mark.parametrize("method", ["allowed", "accept"])
def test_a_constraint_that_fails_ends_its_own_job_alone(loaded, method):
    def fail(self, *token):
        if self.count == 2:
            raise TorchchatError("too complex")
        return getattr(OnlyEven, method)(self, *token)

    engine = loaded().engine
    engine.reserve(2)
    kinds = type("Failing", (OnlyEven,), {method: fail}), OnlyEven
    jobs = [engine.submit(Request([5], seed=0, constraint=kind)) for kind in kinds]
    events = run_all(engine)
    assert [type(events[job][-1]) for job in jobs] == [TorchchatError, Completion]


def test_the_pool_fits_free_memory_or_is_refused(tiny_artifact, monkeypatch):
    engine = load(tiny_artifact).engine
    assert engine.reserve() == 8
    with pytest.raises(TorchchatError, match="from 1 to 8"):
        engine.reserve(9)
    monkeypatch.setattr(checks, "free_memory", lambda _: 12 * engine.backend.description.cache_bytes)
    assert engine.reserve() == 3
    monkeypatch.setattr(checks, "free_memory", lambda _: 6 * engine.backend.description.cache_bytes)
    with pytest.raises(TorchchatError, match=r"caches of 7 sequences.*Lower --max-batch-size"):
        engine.reserve(7)
