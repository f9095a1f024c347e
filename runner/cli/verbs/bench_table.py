"""Bench reports as a table, a column for each."""

import json
from collections.abc import Sequence

from torchchat.models.machine.resources import format_bytes
from torchchat.runner.bench.report import Report
from torchchat.runner.cli.table import format_table


def format_reports(reports: Sequence[Report]) -> str:
    first = reports[0]
    experiment = first["experiment"]
    threads = f", {experiment['threads']} threads" if experiment["threads"] else ""
    facts = [
        ("Model", experiment["model"] + (" (random weights)" if experiment["random_weights"] else "")),
        (
            "Format",
            experiment["dtype"]
            + (f" {json.dumps(experiment['quantize'])}" if experiment["quantize"] else ""),
        ),
        ("Hardware", f"{first['hardware']['gpu'] or first['hardware']['cpu']}{threads}"),
        (
            "Versions",
            ", ".join(f"{name} {version}" for name, version in first["versions"].items() if version),
        ),
        ("Runs", f"medians of {first['repeats']}, decoding {experiment['new_tokens']} tokens"),
    ]
    columns = [_cells(report) for report in reports]
    labels = max(columns, key=len)  # an artifact has every row that a model has
    rows = [
        ["", *(report["experiment"]["mode"] for report in reports)],
        *([label, *(column.get(label, "-") for column in columns)] for label in labels),
    ]
    return f"{format_table(facts, text_columns=2)}\n\n{format_table(rows)}"


def _cells(report: Report) -> dict[str, str]:
    cells = {}
    for prefill in report["prefill"]:
        cells[f"Prefill of {prefill['prompt_tokens']}, tokens/s"] = f"{prefill['tokens_per_s']:.1f}"
        cells[f"First token after {prefill['prompt_tokens']}, ms"] = (
            f"{prefill['time_to_first_token_s'] * 1e3:.1f}"
        )
    for decode in report["decode"]:
        cells[f"Decode at depth {decode['depth']}, tokens/s"] = f"{decode['tokens_per_s']:.1f}"
        if report["experiment"]["speculation"]:
            cells[f"Tokens per pass at depth {decode['depth']}"] = f"{decode['tokens_per_pass']:.2f}"
        cells[f"Share of bandwidth at depth {decode['depth']}"] = f"{decode['bandwidth_share']:.0%}"
    if (plain := report["plain_callable_tokens_per_s"]) is not None:
        cells["Plain aot_load callable, tokens/s"] = f"{plain:.1f}"
    return cells | {
        "Load, s": f"{report['load_s']:.2f}",
        "Warm-up, s": f"{report['warm_up_s']:.2f}",
        "Peak memory": format_bytes(report["peak_memory_bytes"]),
        "Weights": format_bytes(report["weight_bytes"]),
        "Cache": format_bytes(report["cache_bytes"]),
        "Read bandwidth, GB/s": f"{report['read_bytes_per_s'] / 1e9:.1f}",
    }
