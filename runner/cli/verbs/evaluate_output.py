"""What `eval` prints."""

import json
from collections.abc import Mapping
from typing import Any

from torchchat.runner.api import Model
from torchchat.runner.cli.table import format_table
from torchchat.runner.evaluation.scores import Scores


def format_scores(scores: Scores) -> str:
    figures = (
        ("Perplexity per token", scores.perplexity, ".4f"),
        ("The reference's", scores.reference_perplexity, ".4f"),
        ("Mean KL, nats", scores.mean_kl, "z.6f"),
        ("99th percentile KL", scores.p99_kl, "z.6f"),
        ("Same top token", scores.same_top_token, ".2%"),
    )
    rows = [(name, format(value, form)) for name, value, form in figures if value is not None]
    windows = "1 window" if scores.windows == 1 else f"each of {scores.windows} windows"
    scope = f"Scored {scores.tokens} tokens: the second half of {windows} of {scores.window} tokens."
    return f"{scope}\n{format_table(rows)}"


def format_tasks(report: Mapping[str, Any]) -> str:
    from lm_eval.utils import make_table

    counts = ", ".join(
        f"{count['effective']} of {count['original']} in {name}"
        for name, count in report["n-samples"].items()
    )
    return f"Window: {report['window']} tokens. Documents: {counts}.\n{make_table(report).rstrip()}"


def format_json(model: Model, figures: Mapping[str, Any]) -> str:
    held = model.description
    report = {
        "model": held.name,
        "mode": model.mode,
        "dtype": held.dtype,
        "device": str(model.engine.backend.device),
        "recipe": held.recipe,
        "weight_bytes": held.weight_bytes,
        "random_weights": held.random_weights,
        **figures,
    }
    # lm-eval's reports hold NumPy's numbers and functions. JSON has no NaN or infinity, so they become null.
    loose = json.dumps(
        report, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value)
    )
    return json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=2)
