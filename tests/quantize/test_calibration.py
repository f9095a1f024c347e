import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.references import transformers_logits
from tests.tiny_models import CORPUS, FAMILIES, save_tiny_llama, save_tiny_model
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.source import open_model
from torchchat.quantize.methods.sensitivity import sensitivities
from torchchat.quantize.recipe import parse_recipe, resolve_settings
from torchchat.runner.api import load
from torchchat.runner.calibration import with_calibration

GPTQ = {"linear:int4": {"method": "gptq"}}


def backend(model, recipe, device="cpu", **options):
    return load(model, quantize=recipe, device=device, dtype="fp32", **options).engine.backend


def logits(backend, tokens):
    return torch.cat(list(backend.score(tokens))).cpu()


def divergence(exact, rounded):
    return float((exact.softmax(-1) * (exact.log_softmax(-1) - rounded.log_softmax(-1))).sum(-1).mean())


def calibrated(folder, calibration):
    recipe, _ = resolve_settings(parse_recipe(GPTQ | {"calibration": calibration}), None, "cpu")
    return with_calibration(open_model(str(folder)), recipe)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(CORPUS * 2)
    return {"file": str(path), "length": 16}


@pytest.mark.parametrize("family", FAMILIES)
def test_gptq_halves_the_error_on_its_own_text_in_every_family(family, text, device, tmp_path):
    folder = save_tiny_model(family, tmp_path)
    tokens = calibrated(folder, text).samples()[0].tolist()
    exact = transformers_logits(folder, tokens)
    recipes = GPTQ | {"calibration": text}, {"linear:int4": {"method": "nearest"}}
    gptq, nearest = (divergence(exact, logits(backend(folder, each, device), tokens)) for each in recipes)
    assert gptq < nearest / 2


def test_a_search_finds_a_loud_channel_with_no_text(device, tmp_path):
    folder = save_tiny_llama(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][:, 5] = 3  # Neither a gain nor a matrix's own values show this.
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tokens = list(range(100, 160))
    exact = transformers_logits(folder, tokens)
    recipes = "int4", {"linear:int4": {"method": "nearest"}}
    search, nearest = (divergence(exact, logits(backend(folder, each, device), tokens)) for each in recipes)
    assert search < nearest / 2


def test_a_tied_matrix_in_4_bits_is_calibrated_as_the_head(text, tmp_path):
    folder = save_tiny_llama(tmp_path, tie_word_embeddings=True)
    tokens = calibrated(folder, text).samples()[0].tolist()
    exact = transformers_logits(folder, tokens)
    head = {"node_type": "output"}
    recipes = {"linear:int4-gptq": head, "calibration": text}, {"linear:int4": head | {"method": "nearest"}}
    gptq, nearest = (divergence(exact, logits(backend(folder, each), tokens)) for each in recipes)
    assert gptq < nearest


def test_the_model_writes_the_same_text_for_a_seed(tiny_folder):
    first, again, other = (
        calibrated(tiny_folder, {"samples": 3, "length": 64, "seed": seed}).samples() for seed in (0, 0, 1)
    )
    assert first.shape == (3, 64) and torch.equal(first, again) and not torch.equal(first, other)
    assert [3 in opening for opening in first[:, :2].tolist()] == [False, True, False]  # <|im_start|>


def test_random_weights_calibrate_with_no_files_and_repeat(tiny_folder, device):
    recipe = parse_recipe("int4-best").to_json() | {"budget": {"bits": 6.5}}
    recipe["calibration"] = {"samples": 2, "length": 16}
    first, second = (backend(tiny_folder, recipe, device, random_weights=True).decoder for _ in range(2))
    assert all(map(torch.equal, first.parameters(), second.parameters()))


def test_a_file_with_a_bom_and_crlf_is_the_clean_one_and_its_folder_is_not_kept(tiny_folder, text, tmp_path):
    path = tmp_path / "windows.txt"
    path.write_bytes((CORPUS * 2).replace("\n", "\r\n").encode("utf-8-sig"))
    windows = text | {"file": str(path)}
    assert torch.equal(calibrated(tiny_folder, windows).samples(), calibrated(tiny_folder, text).samples())
    recorded = backend(tiny_folder, GPTQ | {"calibration": windows}).description.recipe
    assert recorded["calibration"]["file"] == "windows.txt"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"file": "absent.txt"}, "calibration file absent.txt cannot be read"),
        ({"samples": 4000}, r"holds \d+ samples of 16 tokens, not 4000"),
        ({"file": "/dev/null"}, "holds 0 samples"),
        ({"length": 65}, "made for 64"),
    ],
)
def test_unusable_text_is_refused(tiny_folder, text, change, message):
    with pytest.raises(TorchchatError, match=message):
        calibrated(tiny_folder, text | change)


@pytest.mark.parametrize("matrix", ["blocks.0.qkv", "blocks.1.down"])
def test_a_sensitivity_is_near_the_measured_divergence(matrix, tiny_folder, text):
    rounded = backend(tiny_folder, {"rules": [{"match": matrix, "linear:int4": {"method": "nearest"}}]})
    source = calibrated(tiny_folder, text | {"length": 48})
    samples = source.samples()[:6].tolist()
    measured = sum(divergence(transformers_logits(tiny_folder, ids), logits(rounded, ids)) for ids in samples)
    estimates = sensitivities({matrix: rounded.decoder.get_submodule(matrix)}, source, torch.device("cpu"))
    assert estimates[matrix] == pytest.approx(measured / len(samples), rel=0.35)


@torch.inference_mode()  # as in an export
def test_a_budget_is_spent_on_less_error_and_leaves_a_rule_alone(tiny_folder, text):
    narrow = backend(tiny_folder, "int4")
    megabytes = narrow.description.weight_bytes / 1e6 + 0.04
    rules = [{"match": "*.out", "linear:int4": {}}]
    recipe = {"linear:int4": {}, "rules": rules, "budget": {"megabytes": megabytes}, "calibration": text}
    mixed, tokens = backend(tiny_folder, recipe), list(range(100, 160))
    assert megabytes - 0.012 < mixed.description.weight_bytes / 1e6 <= megabytes
    [notice] = mixed.description.notices
    assert "8 bits to blocks." in notice and ".out" not in notice
    assert {block.out.packing.bits for block in mixed.decoder.blocks} == {4}
    exact = transformers_logits(tiny_folder, tokens)
    assert divergence(exact, logits(mixed, tokens)) < 0.7 * divergence(exact, logits(narrow, tokens))


def test_too_little_memory_to_write_text_is_refused_at_once(tiny_folder, monkeypatch):
    monkeypatch.setattr("torchchat.runner.calibration.free_memory", lambda _: 1000)
    with pytest.raises(TorchchatError, match=r"to write calibration text.*my-text.txt"):
        load(tiny_folder, device="cpu", quantize="int4-best")
