"""Drafts change the number of passes, and nothing else."""

import json
import shutil

import pytest
import torch

from tests.references import some_tokens, transformers_logits
from tests.tiny_models import save_tiny_llama, save_tiny_model
from torchchat.models.errors import TorchchatError
from torchchat.runner.api import load
from torchchat.runner.cli.main import main
from torchchat.runner.speculation.lookup import Lookup

PROMPT = some_tokens(6) * 2
# With few tokens to choose from, a random model repeats itself often, and not always.
FEW = {"logit_bias": {7: 6.0, 8: 6.0, 9: 6.0}, "ignore_eos": True}
SETTINGS = [
    {"temperature": 0, "ignore_eos": True},
    {"seed": 1, "ignore_eos": True, "top_k": 3},
    FEW | {"seed": 2},
    FEW | {"seed": 3, "repetition_penalty": 1.2, "frequency_penalty": 0.1, "presence_penalty": 0.3},
    FEW | {"seed": 4, "logit_bias": FEW["logit_bias"] | {2: 4.0}, "ignore_eos": False},
]


@pytest.fixture(scope="module")
def plain(loaded):
    return loaded(speculate="off")


@pytest.fixture(scope="module", params=["auto", "lookup", "model"])
def drafting(request, loaded, tiny_folder):
    if request.param == "model":
        return loaded(draft_checkpoint_path=tiny_folder, draft_quantize={"linear:int4": {"groupsize": 32}})
    return loaded(speculate=request.param)


def outcome(completion):
    return completion.text, completion.token_ids, completion.finish_reason


def test_the_text_is_that_of_plain_decoding_to_the_end_of_the_context(plain, drafting):
    saved = 0
    for options in SETTINGS:
        expected, actual = (model.generate(PROMPT, **options) for model in (plain, drafting))
        assert outcome(actual) == outcome(expected)
        assert expected.tokens_per_pass == 1
        saved += expected.passes - actual.passes
    assert saved > 0


def test_limits_and_stop_strings_hold_in_the_middle_of_a_draft(plain, drafting):
    options = FEW | {"seed": 5, "logit_bias": {70: 9.0, 71: 7.5}}
    whole = drafting.generate(PROMPT, **options)
    assert whole.tokens_per_pass > 1.2
    for count in range(20, 29):
        assert drafting.generate(PROMPT, max_new_tokens=count, **options).token_ids == whole.token_ids[:count]
        stop = whole.text[count - 12 : count]
        stopped = [outcome(model.generate(PROMPT, stop=stop, **options)) for model in (plain, drafting)]
        assert stopped[0] == stopped[1]


def test_drafts_cross_a_sliding_window(tmp_path):
    folder = save_tiny_model("mistral", tmp_path)
    off, on = (load(folder, device="cpu", dtype="fp32", speculate=mode) for mode in ("off", "lookup"))
    expected, actual = (model.generate(PROMPT, seed=0, **FEW) for model in (off, on))
    assert outcome(actual) == outcome(expected)
    assert actual.passes < expected.passes


def test_a_drafted_token_has_the_models_own_distribution(tiny_folder):
    model = load(tiny_folder, device="cpu", dtype="fp32", speculate="lookup", speculate_k=1)
    choices, draws = [7, 8, 9], 450
    prompt, bias = [7, 8, 9, 8, 7, 7, 9], dict.fromkeys(choices, 50.0)

    def chances(tokens):
        return transformers_logits(tiny_folder, tokens)[-1, choices].double().div(3).softmax(0)

    expected = (
        chances(prompt)[:, None] * torch.stack([chances([*prompt, first]) for first in choices]) * draws
    )
    counts, accepted = torch.zeros(3, 3), 0
    for seed in range(draws):
        completion = model.generate(
            prompt, max_new_tokens=3, temperature=3, top_k=3, seed=seed, logit_bias=bias
        )
        counts[completion.token_ids[0] - 7, completion.token_ids[1] - 7] += 1
        accepted += completion.passes == 1
    assert 0.1 < accepted / draws < 0.9
    assert ((counts - expected) ** 2 / expected).sum() < 26.1  # chi-squared with 8 degrees, at 0.1%


def test_auto_drafts_nothing_for_text_that_does_not_repeat(tiny_folder, monkeypatch):
    model = load(tiny_folder, device="cpu", dtype="fp32")
    sizes, run_rows = [], model.engine.backend.run_rows
    monkeypatch.setattr(
        model.engine.backend, "run_rows", lambda rows: sizes.append(len(rows)) or run_rows(rows)
    )
    model.generate(some_tokens(20), seed=0, temperature=5, top_k=0, ignore_eos=True)
    assert set(sizes) == {1}


def test_a_lookup_goes_on_past_an_edit_and_learns_from_misses():
    lookup, text = Lookup(100), list(range(10, 30))
    lookup.follow([*text, 10, 11, 12, 13, 99], 20)
    assert lookup.draft(3) == [15, 16, 17]
    lookup.follow([*text, 10, 11, 12, 13, 99, 1, 2, 1, 2], 20)
    assert lookup.draft(5) == [1, 2, 1, 2, 1]

    fresh, missed = Lookup(100), Lookup(100)
    tokens = [token for index in range(7) for token in (5, 50 + index)] + [5]
    fresh.follow(tokens, len(tokens))
    missed.follow(tokens, 0)
    assert missed.chances(1)[0] < 0.7 * fresh.chances(1)[0]


def test_random_weights_do_not_speculate_unasked(tiny_folder):
    options = {"params_path": tiny_folder / "config.json", "random_weights": True, "device": "cpu"}
    assert load(**options).generate([5] * 9, temperature=0).tokens_per_pass == 1
    assert load(**options, speculate="lookup").generate([5] * 9, temperature=0).tokens_per_pass > 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": "on"}, "auto, lookup, off"),
        ({"speculate": "off", "speculate_k": 3}, "Leave one out"),
        ({"speculate": "lookup", "draft_checkpoint_path": "x"}, "uses no draft model"),
        ({"draft_quantize": "int8"}, "needs a draft model"),
        ({"speculate_k": 0}, "at least 1"),
        ({"speculate_k": 8}, "checks 7 drafted tokens.*--max-batch-size above 8"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(tiny_artifact, options, message):
    with pytest.raises(TorchchatError, match=message):
        load(tiny_artifact, **options)


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_folder, tmp_path):
    other = save_tiny_llama(tmp_path, vocab_size=300)
    with pytest.raises(TorchchatError, match=r"another vocabulary.*same family"):
        load(tiny_folder, device="cpu", draft_checkpoint_path=other)


@pytest.mark.parametrize("padded", ["model", "draft"])
def test_a_vocabulary_may_be_padded_further_in_either_model(tiny_folder, tmp_path, padded):
    wide = save_tiny_llama(tmp_path, vocab_size=640)
    shutil.copy(tiny_folder / "tokenizer.json", wide)
    ours, theirs = (wide, tiny_folder) if padded == "model" else (tiny_folder, wide)
    drafting = {"draft_checkpoint_path": theirs, "draft_quantize": "int4"}
    off, on = (load(ours, device="cpu", dtype="fp32", **each) for each in ({"speculate": "off"}, drafting))
    options = {"seed": 0, "repetition_penalty": 1.1, "ignore_eos": True}
    assert outcome(on.generate(PROMPT, **options)) == outcome(off.generate(PROMPT, **options))
    assert on.engine.speculator.backends[0].cache[0].keys.any()


def test_the_command_reports_tokens_for_each_pass(tiny_artifact, capsys):
    command = ["generate", str(tiny_artifact), "--temperature", "0", "--ignore-eos", "--json"]
    command += ["--repetition-penalty", "0.1"]  # which rewards repeating
    for flags, drafted in (["--speculate", "off"], False), (["--speculate", "lookup"], True):
        assert main([*command, *flags]) == 0
        out, err = capsys.readouterr()
        assert (json.loads(out)["tokens_per_pass"] > 1, "Tokens per pass: " in err) == (drafted, drafted)
