import json
import sys

import pytest

from tests.tiny_models import CORPUS
from torchchat.runner.api import load
from torchchat.runner.evaluation.tasks import evaluate_tasks, load_tasks

lm_eval = pytest.importorskip("lm_eval")

QUESTIONS = ["Once upon a time,", "Hello, my name is", "<|begin|>Some days", CORPUS]  # the last is cut
CHOICES = [" there was a little girl", " Ada", " rain and thunder"]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "unprompted": {"output_type": "loglikelihood", "doc_to_text": "", "metric_list": [{"metric": "acc"}]},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
    "write": {"output_type": "generate_until", "generation_kwargs": {"until": ["e"], "max_gen_toks": 12}},
}
OTHERS = {
    "draw": {
        "output_type": "generate_until",
        "generation_kwargs": {"temperature": 1, "max_gen_toks": 12},
        "repeats": 2,
    },
    "beams": {"output_type": "generate_until", "generation_kwargs": {"num_beams": 4}},
    "long": {"output_type": "generate_until", "generation_kwargs": {"max_gen_toks": 64}},
    "unsafe": TASKS["write"] | {"unsafe_code": True},
    "remote": TASKS["roll"] | {"dataset_path": "nobody/nothing", "dataset_kwargs": None},
}


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    documents = [
        {"question": question, "choices": CHOICES, "label": index % 3, "answer": CHOICES[index % 3]}
        for index, question in enumerate(QUESTIONS)
    ]
    (data := folder / "documents.jsonl").write_text("\n".join(map(json.dumps, documents)))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    shared |= {"test_split": "test", "doc_to_text": "question", "doc_to_target": "answer"}
    for name, settings in (TASKS | OTHERS).items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | shared | settings))
    return folder


@pytest.fixture(scope="module")
def expected(folder, tiny_folder):
    """lm-eval's own entry point and transformers back end."""
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    def run(tasks, **options):
        model = HFLM(str(tiny_folder), device="cpu", dtype="float32", max_length=48)
        manager = TaskManager(include_path=folder, include_defaults=False)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("lm_eval.evaluator.add_env_info", lambda report: None)  # runs pip, for seconds
            return lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, **options)

    return run


def answers(report, task):
    """transformers shows half a character as U+FFFD, where we show nothing."""
    found = [answer for sample in report["samples"][task] for (answer,) in sample["resps"]]
    flat = [part for answer in found for part in (answer if isinstance(answer, tuple) else [answer])]
    return [part.replace("\ufffd", "") if isinstance(part, str) else float(part) for part in flat]


@pytest.mark.parametrize("kind", ["tiny_folder", "tiny_artifact"])
def test_every_answer_matches_the_transformers_back_end(request, folder, expected, kind):
    model = load(request.getfixturevalue(kind), device="cpu", dtype="fp32")
    ours = evaluate_tasks(model, load_tasks(list(TASKS), include_path=folder), window=48, samples=True)
    theirs = expected(list(TASKS))
    assert any(answers(theirs, "write"))
    assert answers(ours, "write") == answers(theirs, "write")
    for task in "choose", "unprompted", "roll":
        assert any(answers(theirs, task))
        assert answers(ours, task) == pytest.approx(answers(theirs, task), rel=1e-5)


def test_the_verb_draws_lm_evals_examples(run_eval, folder, expected, tiny_artifact):
    flags = "--include-path", folder, "--max-seq-length", 48, "--limit", 3, "--num-fewshot", 2
    ours = json.loads(run_eval(tiny_artifact, "--tasks", "choose,write", *flags, "--json")[0])
    theirs = expected(["choose", "write"], limit=3, num_fewshot=2)
    assert (ours["results"], ours["n-shot"]) == (theirs["results"], {"choose": 2, "write": 2})

    model, tasks = load(tiny_artifact), load_tasks("choose", include_path=folder, num_fewshot=2)
    for _ in range(2):
        ours = evaluate_tasks(model, tasks, window=48, limit=3, samples=True)
        assert answers(ours, "choose") == pytest.approx(answers(theirs, "choose"), rel=1e-5)


def test_a_sampling_task_varies_its_repeats_and_not_its_runs(folder, tiny_folder):
    model, tasks = load(tiny_folder, device="cpu", dtype="fp32"), load_tasks("draw", include_path=folder)
    first, second = (
        evaluate_tasks(model, tasks, limit=1, samples=True)["samples"]["draw"][0]["resps"][0]
        for _ in range(2)
    )
    assert first == second
    assert len(set(first)) == 2


def test_the_table_states_its_window_and_documents(run_eval, folder, tiny_artifact):
    out, _ = run_eval(tiny_artifact, "--tasks", "roll", "--include-path", folder, "--limit", 2)
    assert out.startswith("Window: 64 tokens. Documents: 2 of 4 in roll.\n")
    assert "bits_per_byte" in out


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ("beams", "num_beams"),
        ("unsafe", "runs code"),
        ("remote", "eval --text FILE"),
        ("chose", "mean choose?"),
    ],
)
def test_a_bad_task_is_refused_before_the_model_loads(run_eval, folder, monkeypatch, task, words):
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(folder / "none" / "manager.py"))  # a slow index
    assert words in run_eval("./no-such-model", "--tasks", task, "--include-path", folder, status=2)[1]


def test_what_cannot_be_scored_is_refused(run_eval, folder, tiny_artifact, damaged_folder):
    assert "no room" in run_eval(tiny_artifact, "--tasks", "long", "--include-path", folder, status=2)[1]
    assert "NaN" in run_eval(damaged_folder, "--tasks", "choose", "--include-path", folder, status=2)[1]


def test_a_missing_extra_is_refused_before_the_model_loads(run_eval, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "install '.[eval]'" in run_eval("./no-such-model", status=2)[1]
