"""Loads lm-eval's tasks and runs them: two steps, so that a bad task is refused before a model loads."""

import difflib
import os
import random
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from torchchat.models.errors import TorchchatError, how_to_install
from torchchat.runner.api import Model
from torchchat.runner.evaluation.limits import check_limit, choose_window

Tasks = dict[str, Any]  # what lm-eval's TaskManager loads


def load_tasks(
    names: str | Sequence[str],
    *,
    include_path: str | os.PathLike[str] | None = None,
    num_fewshot: int | None = None,
) -> Tasks:
    """Names are of tasks, groups or tags, and may be joined by commas. Their data sets are downloaded."""
    if find_spec("lm_eval") is None:
        raise TorchchatError(
            f"Tasks need lm-eval, which `eval --text FILE` does not. {how_to_install('eval')}"
        )
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

    joined = names if isinstance(names, str) else ",".join(names)
    wanted = list(dict.fromkeys(name.strip() for name in joined.split(",") if name.strip()))
    if not wanted:
        raise TorchchatError("--tasks names no task. Give one, such as wikitext or hellaswag.")
    if num_fewshot is not None and num_fewshot < 0:
        raise TorchchatError(f"--num-fewshot is {num_fewshot}, but must be 0 or more.")
    manager = _manager(wanted, None if include_path is None else Path(include_path).expanduser())
    # Tasks shuffle with the global generators, and these seeds give the documents of lm-eval's own command.
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    try:
        with redirect_stdout(sys.stderr):
            tasks: Tasks = manager.load(wanted)
    except Exception as error:  # a task file runs code of its own, and downloads
        raise TorchchatError(
            f"lm-eval could not load {', '.join(wanted)} ({type(error).__name__}: {error}). A task needs its "
            "data set, from the Hub or on disk. Without one, score a local file with `eval --text FILE`."
        ) from error
    for name, task in tasks["tasks"].items():
        _check_task(name, task, num_fewshot)
        shots = task.get_config("num_fewshot") if num_fewshot is None else num_fewshot
        task.set_config("num_fewshot", shots or 0)
    return tasks


def evaluate_tasks(
    model: Model, tasks: Tasks, *, window: int | None = None, limit: int | None = None, samples: bool = False
) -> dict[str, Any]:
    """lm-eval's report on the first `limit` documents of each task; with `samples`, on each document too."""
    from lm_eval import evaluate
    from lm_eval.defaults import DEFAULT_OTHER_SEED

    from torchchat.runner.evaluation.harness import HarnessModel

    check_limit(limit)
    window = choose_window(window, model.description)
    for task in tasks["tasks"].values():  # every model gets the same examples
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    with redirect_stdout(sys.stderr):
        report = evaluate(
            HarnessModel(model.engine, window), task_dict=tasks, limit=limit, log_samples=samples
        )
    return {"window": window, **report}


def _manager(names: Sequence[str], folder: Path | None) -> Any:
    from lm_eval.tasks import TaskManager

    if folder is not None:
        if not folder.is_dir():
            raise TorchchatError(
                f"--include-path {folder} is not a folder. Name the one with the YAML files."
            )
        local = TaskManager(include_path=folder, include_defaults=False)
        if set(names) <= set(local.all_subtasks):  # indexing lm-eval's own tasks reads 14,000 files
            return local
    manager = TaskManager(include_path=folder)
    for name in names:
        if name not in manager.all_tasks:
            nearest = difflib.get_close_matches(name[:80], manager.all_tasks, n=1)
            hint = f"Did you mean {nearest[0]}? " if nearest else ""
            raise TorchchatError(
                f"lm-eval has no task {name}. {hint}`lm-eval ls tasks` lists them, and --include-path adds "
                "a folder's YAML files, if they parse."
            )
    return manager


def _check_task(name: str, task: Any, num_fewshot: int | None) -> None:
    from torchchat.runner.evaluation.generation import generation_request

    for flag, cause in ("UNSAFE_CODE", "runs code that the model writes"), ("MULTIMODAL", "is not only text"):
        if getattr(task, flag, False):
            raise TorchchatError(f"The task {name} {cause}, which `eval` does not support. Leave it out.")
    if num_fewshot and task.get_config("num_fewshot") == 0:
        raise TorchchatError(f"The task {name} takes no examples. Leave --num-fewshot out.")
    if task.get_config("output_type") == "generate_until":
        generation_request(task.get_config("generation_kwargs") or {})
