"""The contract that every way of running a model keeps."""

import pytest
import torch

from tests.references import logits_in_pieces, relative_error, some_tokens, transformers_logits
from torchchat.models.errors import TorchchatError
from torchchat.models.sampling.host import draw
from torchchat.models.sampling.row import Row
from torchchat.models.sampling.settings import Sampling, noise_key
from torchchat.runner.api import load

TOKENS = some_tokens(64)  # the whole context


@pytest.fixture(scope="module")
def expected(tiny_folder):
    return transformers_logits(tiny_folder, TOKENS)


ARTIFACTS = {
    "static": {},
    "dynamic": {"dynamic_shapes": True},
    "pte-static": {"suffix": ".pte"},
    "pte-dynamic": {"suffix": ".pte", "dynamic_shapes": True},
    "onnx-standard": {"suffix": ".onnx"},
    "onnx-ort-dynamic": {"suffix": ".onnx", "onnx_target": "ort", "dynamic_shapes": True},
    "pt2": {"suffix": ".pt2"},
}


@pytest.fixture(scope="module", params=["eager", "compile", *ARTIFACTS])
def model(request, device, tiny_folder, exported):
    options = {"device": device, "dtype": "fp32"}
    if request.param not in ARTIFACTS:
        return load(tiny_folder, **options, compile_prefill=request.param == "compile")
    if device == "cuda" and ARTIFACTS[request.param].get("suffix") in (".onnx", ".pte"):
        pytest.skip("this route's runtime is installed for the CPU alone")
    if request.param.startswith("pte"):
        pytest.importorskip("executorch")  # It does not admit every torch that we do.
    return load(exported(tiny_folder, **options, **ARTIFACTS[request.param]))


@pytest.mark.parametrize(
    "ends", [[1, 2, 3], [2, 5, 22, 23, 63, 64], [4, 11, 20], [63, 64], [60, 64], [64]], ids=str
)
def test_logits_are_transformers_however_the_tokens_are_cut(model, expected, ends):
    actual = logits_in_pieces(model.engine.backend, TOKENS, ends)
    assert relative_error(actual, expected[torch.tensor(ends) - 1]) < 1e-5


def test_rewinding_is_passing_a_smaller_position(model, expected):
    backend = model.engine.backend
    backend.read([*TOKENS[:10], *some_tokens(40)], 0)
    assert relative_error(backend.read(TOKENS[10:13], 10)[0], expected[12]) < 1e-5


def test_padding_leaves_later_tokens_in_the_cache(model, expected):
    backend = model.engine.backend
    backend.read(TOKENS[:63], 0)
    backend.read(TOKENS[5:8], 5)
    assert relative_error(backend.read(TOKENS[63:], 63)[0], expected[63]) < 1e-5


@pytest.mark.parametrize(
    ("tokens", "start"), [([512], 0), ([-1], 0), ([1], 64), ([1, 2], 63), ([1], -1), ([], 0)]
)
def test_nothing_out_of_range_reaches_a_kernel(model, tokens, start):
    with pytest.raises(TorchchatError):
        model.engine.backend.read(tokens, start)


def test_scoring_gives_every_position(model, expected):
    for length in 3, 7, 64:
        assert (
            relative_error(torch.cat(list(model.engine.backend.score(TOKENS[:length]))), expected[:length])
            < 1e-5
        )


def test_a_step_mixes_sequences_and_drafts(model, expected, tiny_folder):
    backend, other = model.engine.backend, some_tokens(40)
    others = transformers_logits(tiny_folder, other)
    model.engine.reserve(3)
    backend.read(TOKENS[:61], 0, 2)
    backend.read(other[:30], 0, 1)
    backend.copy_prefix(1, 0, 9)
    steps = [
        [(2, 61), (2, 62), (2, 63), (0, 9), (1, 30), (1, 31)],
        [(0, 10), (0, 11), (1, 32)],
        [(1, 33)],
        [(0, 12)],
    ]
    if model.mode.startswith("compile"):  # each further size of step would take a minute to compile
        steps[:1] = steps[0][:3], steps[0][3:]
    for places in steps:
        rows = [Row((TOKENS if slot == 2 else other)[position], position, slot) for slot, position in places]
        wanted = torch.stack([(expected if slot == 2 else others)[position] for slot, position in places])
        assert relative_error(backend.step(rows), wanted) < 1e-5
    with pytest.raises(TorchchatError, match="no slot 3"):
        backend.step([Row(1, 0, 3)])
    model.engine.reserve(1)


def test_no_gradient_or_view_is_tracked(model):
    assert model.engine.backend.read(TOKENS[:3], 0).is_inference()


@pytest.mark.parametrize("prompt_tokens", [1, 2, 60, 63])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0}, {"top_p": 0.8, "repetition_penalty": 1.5}], ids=str
)
def test_a_seed_gives_the_same_tokens_up_to_the_end_of_the_context(
    model, tiny_folder, prompt_tokens, options
):
    prompt = TOKENS[:prompt_tokens]
    completion = model.generate(prompt, max_new_tokens=50, seed=0, ignore_eos=True, **options)
    assert (len(completion.token_ids), completion.finish_reason) == (min(50, 64 - prompt_tokens), "length")
    tokens = prompt + completion.token_ids
    logits = transformers_logits(tiny_folder, tokens).numpy()
    for position in range(prompt_tokens - 1, len(tokens) - 1):
        seen = torch.zeros(512, dtype=torch.bool).index_fill(0, torch.tensor(tokens[: position + 1]), True)
        assert tokens[position + 1] == draw(
            logits[position], seen.numpy(), Sampling(**options), noise_key(0, 0), position
        )


def test_an_abandoned_stream_does_not_disturb_the_next(model):
    whole = model.generate(TOKENS[:4], max_new_tokens=20, seed=3, ignore_eos=True)
    next(model.stream(TOKENS[:9], ignore_eos=True))
    assert model.generate(TOKENS[:4], max_new_tokens=20, seed=3, ignore_eos=True).token_ids == whole.token_ids
