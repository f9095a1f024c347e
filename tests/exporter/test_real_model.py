"""SmolLM2-135M-Instruct, downloaded from the Hub, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny_models import CORPUS
from torchchat.runner.api import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 64


@pytest.fixture(scope="module")
def greedy():
    """Prompts of 1, 5 and 700 tokens, each with transformers' continuation."""
    ids = AutoTokenizer.from_pretrained(MODEL).encode(CORPUS * 8)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    prompts = [ids[:length] for length in (1, 5, 700)]
    assert len(prompts[-1]) == 700
    outputs = [model.generate(torch.tensor([p]), max_new_tokens=STEPS, do_sample=False)[0] for p in prompts]
    return [(prompt, output[len(prompt) :].tolist()) for prompt, output in zip(prompts, outputs, strict=True)]


@pytest.mark.parametrize("mode", ["eager", "compile", "static", "dynamic", ".pt2"])
def test_greedy_tokens_are_transformers(mode, greedy, exported):
    options = {"device": "cpu", "dtype": "fp32", "max_seq_length": 1024}
    if mode in ("eager", "compile"):
        model = load("smollm2", **options, compile=mode == "compile")
    else:
        suffix = mode if mode == ".pt2" else ".so"
        model = load(
            exported("smollm2", suffix, **options, dynamic_shapes=mode == "dynamic", max_batch_size=2)
        )
    for prompt, expected in greedy:
        assert (
            model.generate(prompt, max_new_tokens=STEPS, temperature=0, ignore_eos=True).token_ids == expected
        )
