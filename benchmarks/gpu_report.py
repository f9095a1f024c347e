"""gpu.py's results as Markdown tables and as a plot."""

from pathlib import Path
from typing import Any

Results = dict[str, dict[str, Any]]


def _limit(report: dict[str, Any]) -> float:
    """Tokens/s if a step did nothing but read its bytes at the measured bandwidth."""
    decode = report["decode"][0]
    return float(decode["tokens_per_s"] / decode["bandwidth_share"])


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def tables(results: Results) -> str:
    ours = {name: report for name, report in results.items() if name != "transformers"}
    speeds, prompts, notes = [], [], []
    for name, report in ours.items():
        shallow, *deep = report["decode"]
        firsts = {each["prompt_tokens"]: each["time_to_first_token_s"] for each in report["prefill"]}
        rates = [
            shallow["tokens_per_s"],
            _limit(report),
            report["plain_callable_tokens_per_s"],
            2048 / firsts[2048],
        ]
        sizes = [report["weight_bytes"] + report["cache_bytes"], report["peak_memory_bytes"]]
        share = f"{shallow['bandwidth_share']:.0%}"
        speeds.append(
            [name, share, *(f"{rate:,.0f}" for rate in rates), *(f"{size / 1e9:.1f}" for size in sizes)]
        )
        if deep:
            prompts.append(
                [name, *(f"{1e3 * time:.1f}" for time in firsts.values()), f"{deep[0]['tokens_per_s']:.0f}"]
            )
    if first := results.get("bf16"):
        notes += [
            f"{first['hardware']['gpu']} reads {first['read_bytes_per_s'] / 1e12:.2f} TB/s.",
            "Export: {:.0f} s with nothing cached, {:.0f} s with its code cached.".format(*first["export_s"]),
            f"Launch to first token: {first['launch_s']:.1f} s.",
            "Logits' relative error against fp32: {:.4f}, and transformers' in bf16 {:.4f}.".format(
                *first["logit_errors"]
            ),
        ]
    if peer := results.get("transformers"):
        notes.append(
            f"transformers {peer['version']}: decode {peer['decode_tokens_per_s']:.0f}, "
            f"prefill of 2048 {peer['prefill_tokens_per_s']:,.0f}."
        )
    speed_header = ["", "Share of bandwidth", "Decode", "Limit", "Plain callable", "Prefill of 2048"]
    prompt_header = ["", "First token after 16, ms", "100", "2048", "7000", "Decode at depth 7680"]
    return "\n\n".join(
        [
            _table([*speed_header, "Weights and cache, GB", "Peak, GB"], speeds),
            _table(prompt_header, prompts),
            *notes,
        ]
    )


def plot(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    names = ["bf16", "int8", "int4"]
    labels = ["transformers, bf16", *(f"torchchat, {name}" for name in names)]
    rates = [results["transformers"]["decode_tokens_per_s"]]
    rates += [results[name]["decode"][0]["tokens_per_s"] for name in names]
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 2.6), layout="constrained")
    limits = [_limit(results[name]) for name in [names[0], *names]]
    axes.bar_label(
        axes.barh(labels, limits, color="#d9d9d9", label="memory limit"), fmt="%.0f", padding=3, color="#666"
    )
    bars = axes.barh(labels, rates, color="#1f6feb", label="measured")
    axes.bar_label(bars, fmt="%.0f", label_type="center", color="white")
    axes.set(
        xlabel="tokens/s at batch 1", title=f"Llama-3-8B's shape on an {results['bf16']['hardware']['gpu']}"
    )
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
