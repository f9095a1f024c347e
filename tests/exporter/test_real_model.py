"""SmolLM2-135M-Instruct, downloaded from the Hub, against transformers."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny_models import CORPUS
from torchchat.quantize.kernels import cpu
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


def test_int8_arithmetic_stays_near_the_twin_on_real_activations():
    """They have outliers, which tiny random models lack. The kernels run uncompiled, so on any host."""
    ids = AutoTokenizer.from_pretrained(MODEL).encode(CORPUS * 2)[:64]
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        exact = reference(torch.tensor([ids])).logits[0]
    backend = load("smollm2", device="cpu", dtype="fp32", quantize="int8", max_seq_length=64).engine.backend

    def divergence():
        scores = torch.cat(list(backend.score(ids))).log_softmax(-1)
        return float(F.kl_div(scores, exact.softmax(-1), reduction="batchmean"))

    twin = divergence()
    for module in backend.decoder, *backend.decoder.blocks:
        module.kernels = replace(module.kernels, project=partial(cpu.project, instruction_set="avx512_vnni"))
    assert twin != divergence() < 1.2 * twin
