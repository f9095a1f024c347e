import json
import re
import shutil

import pytest
import torch

from torchchat.runner import api
from torchchat.runner.cli.main import main
from torchchat.runner.cli.parser import parse_arguments
from torchchat.runner.cli.prompt import read_prompt


@pytest.fixture
def cli(capsys):
    def run(*argv, status=0):
        code = main([str(word) for word in argv])
        out, err = capsys.readouterr()
        assert code == status, err
        return out, err

    return run


@pytest.fixture
def records(cli, tiny_artifact):
    def run(*flags):
        out, _ = cli("generate", "--dso-path", tiny_artifact, "--json", "--max-new-tokens", 16, *flags)
        return [json.loads(line) for line in out.splitlines()]

    return run


def between_markers(out):
    before, text, after = re.split(r"^(?:-{8}|={8}).*\n", out, flags=re.MULTILINE)
    assert before == ""
    return text, after


def test_generate_prints_the_lines_that_scripts_read(cli, records, tiny_artifact):
    flags = ["--seed", 0, "--num-samples", 2, "--max-new-tokens", 16]
    out, err = cli("generate", "--dso-path", tiny_artifact, *flags)
    text, figures = between_markers(out)
    assert text == "".join(f"Hello, my name is{record['text']}\n" for record in records(*flags))
    labels = ["", " (total)", " (first token)", " (next tokens)"]
    assert re.sub(r"\d+\.\d\d$", "N", figures, flags=re.MULTILINE).splitlines() == [
        f"Average tokens/sec{label}: N" for label in labels
    ]
    sample = "Time for inference {}: N sec total\nTime to first token: N sec\nBandwidth achieved: N GB/s\n"
    sample += "Tokens per pass: N\n"
    expected = "Time to load model: N sec\nTime to warm up: N sec\n" + sample.format(1) + sample.format(2)
    assert re.sub(r"\d+\.\d+", "N", err).endswith(expected)


def test_a_prompt_cannot_add_a_marker_line(cli, tiny_artifact):
    out, _ = cli("generate", tiny_artifact, "--prompt", "a\n--------\nb", "--max-new-tokens", 1, "--seed", 0)
    assert "--------" not in between_markers(out)[0]


def test_samples_differ_and_the_printed_seed_repeats_them_all(records):
    first, second = records("--num-samples", 2, "--ignore-eos")
    assert first["token_ids"] != second["token_ids"]
    assert (len(first["token_ids"]), first["prompt_tokens"], first["finish_reason"]) == (16, 6, "length")
    assert {"text", "time_to_first_token_s", "decode_tokens_per_s"} < first.keys()
    again = records("--num-samples", 2, "--ignore-eos", "--seed", first["seed"])
    assert [each["token_ids"] for each in again] == [first["token_ids"], second["token_ids"]]


@pytest.mark.parametrize("flags", [("--top-k", 1), ("--top-p", 1e-6), ("--min-p", 1)])
def test_each_filter_can_leave_only_the_best_token(records, flags):
    greedy = records("--temperature", 0)[0]["token_ids"]
    assert records("--seed", 0)[0]["token_ids"] != greedy
    assert records("--seed", 0, *flags)[0]["token_ids"] == greedy


def test_a_repetition_penalty_stops_repeats(records):
    flags = ["--temperature", 0, "--ignore-eos", "--max-new-tokens", 50]
    assert len(set(records(*flags)[0]["token_ids"])) < 50
    assert len(set(records(*flags, "--repetition-penalty", 100)[0]["token_ids"])) == 50


def test_any_of_several_stop_strings_ends_the_text(records):
    text = records("--seed", 0, "--ignore-eos")[0]["text"]
    stop = text[8:11]
    (record,) = records("--seed", 0, "--ignore-eos", f"--stop={stop}", "--stop", "never said")
    assert (record["text"], record["finish_reason"]) == (text[: text.index(stop)], "stop")


def test_a_full_context_ends_the_text_with_a_notice(cli, tiny_artifact):
    _, err = cli("generate", tiny_artifact, "--ignore-eos")
    assert "Stopped after 58 tokens, as the context of 64 is full." in err


def test_the_chat_template_wraps_the_prompt(records):
    assert records("--apply-chat-template")[0]["prompt_tokens"] > records()[0]["prompt_tokens"]


def test_sequential_prefill_reads_a_token_a_call(records, monkeypatch):
    from torchchat.runner.backends.aoti.dso import DsoBackend

    sizes, run_chunk = set(), DsoBackend.run_chunk

    def recording(self, tokens, *others):
        sizes.add(len(tokens))
        return run_chunk(self, tokens, *others)

    expected = records("--temperature", 0)[0]["token_ids"]
    monkeypatch.setattr(DsoBackend, "run_chunk", recording)
    assert records("--temperature", 0, "--sequential-prefill")[0]["token_ids"] == expected
    assert sizes == {1}


def test_profile_writes_a_chrome_trace(records, tmp_path):
    assert len(records("--profile", tmp_path / "trace")) == 1
    assert json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]


def test_threads_come_from_the_flag_then_the_environment_then_the_cores(records, monkeypatch):
    counts = []
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr("torchchat.runner.threads.usable_cores", lambda: 5)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    records("--threads", 3)
    records()
    monkeypatch.delenv("OMP_NUM_THREADS")
    records()
    assert counts == [3, 5]


def test_random_weights_are_declared_and_sizes_are_given_before_and_after(cli, tiny_folder):
    flags = ["--random-weights", "--quant", '{"linear:int8": {}}', "--device", "cpu", "--max-new-tokens", 2]
    _, err = cli("generate", tiny_folder, *flags, "-v")
    assert "The weights are random" in err
    assert re.search(r"^layer +int8 with a scale for each row +8 +282.6 kB +1\d\d\.\d kB$", err, re.MULTILINE)


@pytest.mark.parametrize("content", [b"na\xc3\xafve\nb\n", b"\xef\xbb\xbfna\xc3\xafve\r\nb\r\n"])
def test_a_prompt_file_reads_as_the_clean_text(records, tmp_path, content):
    (tmp_path / "prompt").write_bytes(content)
    assert read_prompt(str(tmp_path / "prompt")) == "naïve\nb\n"
    from_file = records("--prompt-file", tmp_path / "prompt", "--seed", 0)
    assert from_file[0]["token_ids"] == records("--prompt", "naïve\nb\n", "--seed", 0)[0]["token_ids"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("naïve".encode("latin-1"), "not UTF-8"),
        ("text".encode("utf-16"), "not UTF-8"),
        ("text".encode("utf-16-le"), "not UTF-8"),
        (b"a" * 4_000_001, "larger than"),
        (b"a b " * 100, "the context holds 64"),
    ],
    ids=["latin-1", "utf-16", "utf-16-le", "huge", "long"],
)
def test_a_prompt_file_that_cannot_be_used_is_refused(cli, tiny_artifact, tmp_path, content, message):
    (tmp_path / "prompt").write_bytes(content)
    out, err = cli("generate", tiny_artifact, "--prompt-file", tmp_path / "prompt", status=2)
    assert out == ""
    assert message in err


def test_inspect_gives_weights_and_cache_apart(cli, tiny_artifact):
    table, _ = cli("inspect", tiny_artifact)
    manifest = json.loads(cli("inspect", "--dso-path", tiny_artifact, "--json")[0])
    assert manifest["cache_bytes"] == 2 * 2 * 2 * 64 * 16 * 4  # layers, K and V, heads, context, width, fp32
    assert manifest["weight_bytes"] == sum(group["stored_bytes"] for group in manifest["model"]["stored"])
    assert re.search(r"^Weights .* kB\nCache +64 tokens +32.8 kB$", table, re.MULTILINE)
    assert manifest["target"]["torch_version"] in table


def test_inspect_refuses_a_truncated_file(cli, tiny_artifact, tmp_path):
    with shutil.copy(tiny_artifact, tmp_path / "cut.so").open("r+b") as file:
        file.truncate(tiny_artifact.stat().st_size - 100)
    assert "truncated" in cli("inspect", tmp_path / "cut.so", status=2)[1]


def test_torchchats_abbreviations_stay_unambiguous():
    args = parse_arguments(["export", "--quant", "{}", "--checkpoint", "folder", "--output-dso", "a.so"])
    assert (args.quantize, args.checkpoint_path, args.output_dso_path) == ("{}", "folder", "a.so")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("generate --schema {type:object}", ["`{type:object}`", "double quotes"]),
        ("generate --schema absent.json", ["absent.json", "No such file"]),
        ("generate --chat", ["--chat is not supported", "`chat`"]),
        ("generate --port 80", ["--port is not supported here", "`server`"]),
        ("export smollm2 --output-aoti a.pt2 --output-pte a.pte", ["--output-aoti-package-path and", "one"]),
        ("export smollm2 --output-dso a.so --onnx-target ort", ["--onnx-target", "--output-onnx-path"]),
        ("export smollm2 --output-dso a.ONNX", ["writes a .so", "--output-onnx-path"]),
        ("export smollm2", ["--output-dso-path"]),
        ("generate --pte-path a.pte", ["no file a.pte", "--output-pte-path"]),
        ("generate --gguf-path a.gguf", ["--gguf-path a.gguf does not exist"]),
        ("generate --params-table 8B --random-weights", ["8B is unknown", "Meta-Llama-3-8B"]),
        ("generate smollm2 --distributed", ["--distributed is not", "--quantize"]),
        ("generate --image-prompts a.png b.png", ["--image-prompts is not"]),
        ("generate --speculate always", ["always", "lookup", "off"]),
        ("generate --dynamic-shapes", ["--dynamic-shapes", "generate --help"]),
        ("generate", ["Name a model"]),
        ("generate --num-samples 0", ["--num-samples", "at least 1"]),
        ("generate --temperature nan", ["--temperature"]),
        ("generate --stop=", ["--stop", "empty"]),
        ("generate --prompt a --prompt-file b", ["--prompt-file", "not allowed"]),
        ("generate --prompt-file absent.txt", ["absent.txt", "No such file"]),
        ("generate --profile absent/trace", ["absent/trace.json"]),
        ("inspect", ["FILE"]),
    ],
)
def test_a_mistake_exits_2_with_one_line(cli, command, words):
    out, err = cli(*command.split(), status=2)
    assert out == ""
    assert len(err.splitlines()) == 1
    assert [word for word in words if word not in err] == []


def test_hints_are_accepted_with_a_line_each(cli, tiny_artifact):
    hints = ["--max-autotune", "--attention-backend", "math", "--accumulate-tokens", 8, "--is-chat-model"]
    _, err = cli("generate", *hints, tiny_artifact, "--speculate", "off", "--max-new-tokens", 1)
    assert re.findall(r"^(\S+) has no effect here", err, re.MULTILINE) == [
        hint for hint in hints if str(hint).startswith("--")
    ]


def test_verbose_adds_the_traceback(cli):
    assert "Traceback" in cli("inspect", "absent.so", "-v", status=2)[1]


def test_running_out_of_memory_is_explained_and_other_faults_are_not_hidden(cli, monkeypatch):
    errors = [RuntimeError("a fault"), torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")]

    def load(*_, **__):
        raise errors.pop()

    monkeypatch.setattr(api, "load", load)
    assert "allocate 2 GiB. Shrink the model with --quantize" in cli("generate", "smollm2", status=2)[1]
    with pytest.raises(RuntimeError, match="a fault"):
        main(["generate", "smollm2"])


@pytest.mark.gpu
def test_a_gpu_run_reports_its_memory(cli, tiny_folder):
    out, _ = cli("generate", tiny_folder, "--device", "cuda", "--max-new-tokens", 2)
    assert re.search(r"^Memory used: \d+\.\d\d GB$", out, re.MULTILINE)


def test_generate_takes_a_schema_as_text_or_in_a_file(cli, tiny_artifact, tmp_path):
    schema = json.dumps({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]})
    (file := tmp_path / "schema.json").write_text(schema + "\r\n", "utf-8-sig")
    for spec in schema, file:
        record = json.loads(cli("generate", tiny_artifact, "--schema", spec, "--json")[0])
        assert json.loads(record["text"]) in ({"ok": True}, {"ok": False})
        assert record["finish_reason"] == "stop"
