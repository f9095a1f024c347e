import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from tests.references import transformers_logits
from tests.tiny_models import CORPUS, save_tiny_llama
from torchchat.models.errors import TorchchatError
from torchchat.runner.api import load
from torchchat.runner.engine import Request
from torchchat.runner.evaluation.text import evaluate_text
from torchchat.runner.evaluation.windows import cut_windows

TEXT = CORPUS + "\n" + CORPUS[::-1]
FP32 = ("--device", "cpu", "--dtype", "fp32")


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "text.txt").write_text(TEXT)
    return path


@pytest.fixture
def report(run_eval, text):
    return lambda *flags, status=0: json.loads(run_eval(*flags, "--text", text, "--json", status=status)[0])


@pytest.fixture
def model(tiny_folder):
    return load(tiny_folder, device="cpu", dtype="fp32")


def expected_predictions(folder, size, count):
    """transformers' log-probabilities of the second halves, and the tokens that they predict."""
    tokens = AutoTokenizer.from_pretrained(folder).encode(TEXT)
    windows = [[1, *tokens[start + 1 : start + size]] for start in range(0, size * count, size)]
    logits = torch.cat([transformers_logits(folder, window)[size // 2 : -1] for window in windows])
    return logits.double().log_softmax(-1), torch.tensor(windows)[:, size // 2 + 1 :].flatten()


def test_every_figure_matches_transformers(report, tiny_folder, tmp_path):
    other = save_tiny_llama(tmp_path / "other", rms_norm_eps=0.002)
    scores = report(other, *FP32, "--reference", tiny_folder, "--max-seq-length", 51, "--limit", 3)
    (ours, targets), (theirs, _) = (expected_predictions(folder, 51, 3) for folder in (other, tiny_folder))
    divergence = torch.nn.functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(-1)
    expected = {
        "perplexity": torch.nn.functional.nll_loss(ours, targets).exp().item(),
        "reference_perplexity": torch.nn.functional.nll_loss(theirs, targets).exp().item(),
        "mean_kl": divergence.mean().item(),
        "p99_kl": np.percentile(divergence, 99),
        "same_top_token": (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item(),
        **{"window": 51, "windows": 3, "tokens": 75},
    }
    assert 0 < expected["same_top_token"] < 1
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("flags", [(), ("--max-seq-length", 21), ("--sequential-prefill", "--limit", 2)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_fp32_artifact_scores_as_eager_does(report, exported, tiny_folder, dynamic, flags):
    artifact = exported(tiny_folder, device="cpu", dtype="fp32", dynamic_shapes=dynamic)
    scores, eager = report(artifact, "--reference", tiny_folder, *flags), report(tiny_folder, *FP32, *flags)
    assert scores["perplexity"] == pytest.approx(eager["perplexity"], rel=1e-3)
    assert (scores["window"], scores["tokens"]) == (eager["window"], eager["tokens"])
    assert scores["p99_kl"] < 1e-6


def test_the_report_states_its_unit_window_and_token_count(run_eval, tiny_artifact, text):
    out, _ = run_eval("--dso-path", tiny_artifact, "--text", text, "--limit", 2)
    assert out.startswith("Scored 62 tokens: the second half of each of 2 windows of 64 tokens.\n")
    assert "Perplexity per token" in out
    assert "KL" not in out


def test_the_reference_takes_neither_the_recipe_nor_the_dtype(report, tiny_folder, tiny_artifact):
    flags = tiny_folder, "--device", "cpu", "--quantize", '{"linear:int4": {}}', "--limit", 2
    named, exported = (report(*flags, "--reference", each) for each in (tiny_folder, tiny_artifact))
    assert named["mean_kl"] == pytest.approx(exported["mean_kl"], rel=1e-4)
    assert named["mean_kl"] > 1e-3


def test_a_bom_and_crlf_change_nothing(report, tiny_artifact, text):
    clean = report(tiny_artifact)
    text.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert report(tiny_artifact) == clean


def test_thresholds_fail_a_job(run_eval, report, tiny_folder, tiny_artifact, text):
    flags = tiny_folder, "--device", "cpu", "--reference", tiny_artifact, "--limit", 1
    scores = report(*flags)
    for flag, value in ("--max-perplexity", scores["perplexity"]), ("--max-kl", scores["mean_kl"]):
        assert report(*flags, flag, value * 1.01) == scores
        assert flag in run_eval(*flags, "--text", text, flag, value * 0.99, status=1)[1]


def test_nan_fails_and_is_null_in_json(run_eval, damaged_folder, tiny_artifact, text):
    flags = "--text", text, "--json", "--limit", 1
    out, err = run_eval(damaged_folder, *FP32, *flags, "--max-perplexity", 1e9, status=1)
    assert json.loads(out)["perplexity"] is None
    assert "--max-perplexity" in err
    assert (
        "damaged: The model's output is NaN"
        in run_eval(tiny_artifact, *flags, "--reference", damaged_folder, status=1)[1]
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--max-seq-length", 65), "65, and tiny has a context of 64"),
        (("--max-seq-length", 2), "at least 3 tokens"),
        (("--max-kl", 1), "--max-kl needs --reference"),
        (("--max-perplexity", "nan"), "must be a number"),
        (("--tasks", "wikitext"), "Leave one out"),
        (("--text", "missing.txt"), "cannot be read"),
    ],
)
def test_mistakes_are_refused(run_eval, tiny_artifact, text, flags, words):
    assert words in run_eval(tiny_artifact, "--text", text, *flags, status=2)[1]


def test_a_reference_with_other_tokens_is_refused(run_eval, tiny_folder, tiny_artifact, text, tmp_path):
    swapped = shutil.copytree(tiny_folder, tmp_path / "swapped")
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    for other in swapped, save_tiny_llama(tmp_path / "smaller", vocab_size=300):
        _, err = run_eval(tiny_artifact, "--text", text, "--reference", other, status=2)
        assert "another vocabulary or tokenizer" in err


def test_a_wrong_reference_is_refused_before_the_model_loads(run_eval, tiny_artifact, text, tmp_path):
    other = save_tiny_llama(tmp_path / "other", vocab_size=300, max_position_embeddings=128)
    flags = other, "--text", text, "--reference", tiny_artifact
    for window, words in (64, "another vocabulary"), (128, "tiny has a context of 64"):
        _, err = run_eval(*flags, "--max-seq-length", window, status=2)
        assert words in err
        assert "Loaded other" not in err


def test_random_weights_of_another_kind_of_device_are_no_reference(tiny_folder):
    model, reference = (load(tiny_folder, device="cpu", random_weights=True) for _ in range(2))
    assert evaluate_text(model, TEXT, reference=reference, limit=1).mean_kl == 0
    reference.engine.backend.description = replace(reference.description, device_type="cuda")
    with pytest.raises(TorchchatError, match="--reference-device cpu"):
        evaluate_text(model, TEXT, reference=reference)


def test_a_short_text_is_one_window(model):
    scores = evaluate_text(model, "Once upon a time, there was")
    assert (scores.windows, scores.window) == (
        1,
        len(model.engine.tokenizer.encode("Once upon a time, there was")),
    )
    with pytest.raises(TorchchatError, match="too few"):
        evaluate_text(model, "a")
    with pytest.raises(TorchchatError, match="its own reference"):
        evaluate_text(model, TEXT, reference=model)


def test_text_that_spells_a_special_token_stays_text(model):
    (window,) = cut_windows(model.engine.tokenizer, "a<|im_end|>b", 64)
    assert model.engine.tokenizer.decode(window) == "a<|im_end|>b"


def test_the_engine_reuses_no_prefix_that_scoring_overwrote(model):
    request = Request(list(range(10, 50)), 8, seed=0, ignore_eos=True, reuse_prefix=True)
    *_, before = model.engine.generate(request)
    evaluate_text(model, TEXT, limit=1)
    *_, after = model.engine.generate(request)
    assert after.token_ids == before.token_ids
