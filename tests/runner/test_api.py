import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from tests.tiny_models import save_tiny_llama, save_tiny_tokenizer
from torchchat.runner import threads
from torchchat.runner.api import TorchchatError, export, load

GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tiny_artifact):
    return load(tiny_artifact)


def test_an_artifact_and_its_folder_give_the_same_text(model, tiny_folder):
    eager = load(tiny_folder, device="cpu", dtype="fp32")
    assert (model.mode, eager.mode) == ("static", "eager")
    assert model.generate("Once upon", **GREEDY).token_ids == eager.generate("Once upon", **GREEDY).token_ids


def test_the_stream_joins_to_the_completion(model):
    pieces = list(model.stream("Once upon", seed=3, ignore_eos=True))
    assert len(pieces) > 1
    assert "".join(pieces) == model.generate("Once upon", seed=3, ignore_eos=True).text


def test_two_models_of_one_file_stream_side_by_side(model, tiny_artifact):
    first, second = model.stream("Once upon", **GREEDY), load(tiny_artifact).stream("The user asks", **GREEDY)
    start = next(first)
    assert list(second)
    assert start + "".join(first) == model.generate("Once upon", **GREEDY).text


def test_a_bad_request_is_refused_before_the_stream_is_read(model):
    with pytest.raises(TorchchatError, match="65 tokens"):
        model.stream([5] * 65)
    with pytest.raises(TypeError, match="temprature"):
        model.stream("Once", temprature=0)
    with pytest.raises(TorchchatError, match="as text"):
        model.stream([5], apply_chat_template=True)


def test_one_stop_string_is_not_taken_for_its_letters(model):
    assert model.request("Once", stop="END").stop == ("END",)


def test_the_chat_template_gives_transformers_ids(model, tiny_folder):
    expected = AutoTokenizer.from_pretrained(tiny_folder).apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True
    )["input_ids"]
    assert model.request("Hello", apply_chat_template=True).prompt == expected


def test_an_artifact_is_known_under_any_name(tiny_artifact, tmp_path):
    assert load(str(shutil.copy(tiny_artifact, tmp_path / "renamed"))).mode == "static"
    with pytest.raises(TorchchatError, match="no file"):
        load(tmp_path / "absent.so")
    with pytest.raises(TorchchatError, match="not a model to export"):
        export(tiny_artifact, tmp_path / "again.so")


def test_settings_that_agree_with_an_artifact_are_accepted(tiny_artifact, tiny_folder):
    model = load(
        tiny_folder,
        dso_path=tiny_artifact,
        device="cpu",
        dtype="float",
        quantize={"precision": {"dtype": "fp32"}, "executor": {"accelerator": "fast"}},
        max_seq_length=64,
        checkpoint_path=tiny_folder / "model.safetensors",
        params_path=tiny_folder / "config.json",
        tokenizer_path=tiny_folder / "tokenizer.json",
    )
    assert model.description.name == "tiny"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "bf16"}, "float32, not bfloat16.*--dtype"),
        ({"quantize": {"precision": {"dtype": "fp16"}}}, "float32, not float16.*--quantize"),
        ({"quantize": {"linear:int8": {}}}, "another recipe"),
        ({"quantize": {"executor": {"accelerator": "cuda"}}}, "built for cpu"),
        ({"device": "cuda"}, "built for cpu"),
        ({"max_seq_length": 32}, "64 tokens, not 32"),
        ({"random_weights": True}, "not random"),
        ({"compile": True}, "compiled already"),
        ({"checkpoint_path": "absent"}, "does not exist"),
        ({"model": "llama3"}, "holds tiny, not meta-llama"),
    ],
)
def test_settings_that_disagree_with_an_artifact_are_refused(tiny_artifact, options, message):
    with pytest.raises(TorchchatError, match=message):
        load(dso_path=tiny_artifact, **options)


def test_another_models_files_beside_an_artifact_are_refused(tiny_artifact, tmp_path):
    other = save_tiny_llama(tmp_path / "other", num_hidden_layers=1)
    for options in {"checkpoint_path": other}, {"params_path": other / "config.json"}:
        with pytest.raises(TorchchatError, match="layers is 2, not 1"):
            load(tiny_artifact, **options)
    with pytest.raises(TorchchatError, match="another tokenizer"):
        load(tiny_artifact, tokenizer_path=save_tiny_tokenizer(tmp_path / "small", 300))


def test_the_same_tokenizer_in_other_bytes_agrees(tiny_artifact, tiny_folder, tmp_path):
    content = json.loads((tiny_folder / "tokenizer.json").read_bytes())
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    assert load(tiny_artifact, tokenizer_path=tmp_path).mode == "static"


def test_an_artifact_beats_the_environment_and_says_so(tiny_artifact, monkeypatch, caplog):
    monkeypatch.setenv("TORCHCHAT_DEVICE", "cuda")
    monkeypatch.setenv("TORCHCHAT_PRECISION", "fp16")
    assert load(tiny_artifact).description.dtype == "float32"
    assert caplog.messages == [
        "Using float32 from the artifact, not float16 from TORCHCHAT_PRECISION.",
        "Using cpu from the artifact, not cuda from TORCHCHAT_DEVICE.",
    ]


@pytest.mark.parametrize(
    ("current", "variable", "asked", "expected", "notices"),
    [
        (64, None, None, 4, 1),  # torch's own choice, in a container
        (1, None, None, 1, 0),
        (7, None, None, 7, 0),
        (64, "64", None, 64, 0),
        (64, "64", 3, 3, 0),
    ],
)
def test_only_torchs_own_thread_count_is_replaced(
    monkeypatch, caplog, current, variable, asked, expected, notices
):
    counts = [current]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(threads, "usable_cores", lambda: 4)
    monkeypatch.setattr(threads.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: range(128))
    monkeypatch.setenv("OMP_NUM_THREADS", variable or "")
    threads.set_threads(asked)
    assert (counts[-1], len(caplog.messages)) == (expected, notices)


@pytest.mark.parametrize("count", [0, 100_000])
def test_an_impossible_thread_count_is_refused(tiny_artifact, count):
    with pytest.raises(TorchchatError, match="--threads"):
        load(tiny_artifact, threads=count)
