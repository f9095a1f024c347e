"""The generation loop, on a scripted model."""

from dataclasses import replace

import pytest
import torch

from torchchat.models.errors import TorchchatError
from torchchat.runner.api import Model, load
from torchchat.runner.backends.base import Backend
from torchchat.runner.engine import Engine

EOS = 2


class Scripted(Backend):
    """Its logits name the script's next token. None stands for NaN."""

    def __init__(self, description, script):
        super().__init__(description, torch.device("cpu"))
        self.script, self.passes = list(script), []

    def chunk_size(self, remaining):
        return min(remaining, 8)

    def run_chunk(self, tokens, start, slot):
        self.passes.append((start, len(tokens)))
        return torch.zeros(len(tokens), 1)

    def run_step(self, tokens, placement):
        return self.run_head(self.run_chunk(tokens, int(placement.positions), 0))

    def run_head(self, hidden):
        logits, token = torch.zeros(1, 512), self.script.pop(0)
        logits[0, token or 0] = torch.nan if token is None else 100
        return logits


@pytest.fixture(scope="module")
def tiny(tiny_folder):
    return load(tiny_folder, device="cpu", dtype="fp16")


def scripted(tiny, *parts, stop_ids=(EOS,)):
    encode = tiny.engine.tokenizer.encode
    script = [token for part in parts for token in (encode(part)[1:] if isinstance(part, str) else [part])]
    text = replace(tiny.engine.text, stop_ids=stop_ids)
    return Model(Engine(Scripted(tiny.description, script), text), "scripted", 0.0)


@pytest.mark.parametrize(
    ("parts", "text"), [(("ok E", "N", "D more"), "ok "), (("ok E", "N", EOS), "ok EN")], ids=["met", "begun"]
)
def test_a_stop_string_across_tokens(tiny, parts, text):
    completion = scripted(tiny, *parts).generate("a", stop="END")
    assert (completion.text, completion.finish_reason) == (text, "stop")
    assert "".join(scripted(tiny, *parts).stream("a", stop="END")) == text


def test_any_stop_id_ends_the_text_and_is_not_shown(tiny):
    completion = scripted(tiny, "hi", 70, "more", stop_ids=(EOS, 70)).generate("a")
    assert (completion.text, completion.finish_reason) == ("hi", "stop")
    assert 70 not in completion.token_ids


def test_ignoring_eos_gives_exactly_the_tokens_asked_for(tiny):
    model = scripted(tiny, 9, EOS, 9, 9, 9)
    assert model.generate("a", max_new_tokens=4, ignore_eos=True).token_ids == [9, EOS, 9, 9]
    assert model.engine.backend.script == [9]


def test_prompts_are_read_in_chunks_or_a_token_at_a_time(tiny):
    model = scripted(tiny, 9, 9, 9)
    backend = model.engine.backend
    model.generate([5] * 19, max_new_tokens=2)
    assert backend.passes == [(0, 8), (8, 8), (16, 3), (19, 1)]
    backend.sequential_prefill = True
    model.generate([5] * 3, max_new_tokens=1)
    assert backend.passes[4:] == [(0, 1), (1, 1), (2, 1)]


def test_a_prompt_past_the_context_is_refused_with_both_numbers(tiny):
    with pytest.raises(TorchchatError, match=r"65 tokens.*holds 64"):
        tiny.generate([5] * 65)


def test_nan_in_float16_suggests_bfloat16(tiny):
    with pytest.raises(TorchchatError, match="--dtype bf16"):
        scripted(tiny, 9, None).generate("a")


def test_an_older_stream_cannot_go_on_in_a_newer_ones_cache(tiny):
    older = tiny.stream("a", seed=1, ignore_eos=True)
    next(older)
    tiny.generate("b", max_new_tokens=2)
    with pytest.raises(TorchchatError, match="newer generation"):
        list(older)
