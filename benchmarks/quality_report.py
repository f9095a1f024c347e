"""quality.py's results as a Markdown table and as a plot. What was not measured is left out."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

Rows = dict[tuple[str, str], dict[str, Any]]  # by model and preset

_MARKERS = "P^vos*Do<"


def _figures(row: dict[str, Any]) -> dict[str, float | None]:
    return row.get("wikitext", {}) | {
        "megabytes": row.get("weight_bytes", 0) / 1e6 or None,
        "speed": row.get("decode_tokens_per_s"),
        "code_kl": row.get("code", {}).get("mean_kl"),
    }


def table(rows: Rows) -> str:
    columns = {
        "megabytes": ("Weights, MB", ",.1f"),
        "speed": ("Decode, tokens/s", ".1f"),
        "mean_kl": ("Mean KL", ".5f"),
        "p99_kl": ("99th percentile", ".4f"),
        "same_top_token": ("Same top token", ".1%"),
        "perplexity": ("Perplexity", ".2f"),
        "code_kl": ("Mean KL on code", ".5f"),
    }
    lines = [["Model", "Weights", *(title for title, _ in columns.values())], ["---"] * (2 + len(columns))]
    for (size, preset), row in rows.items():
        figures = _figures(row)
        cells = [format(figures[key], form) if figures.get(key) else "" for key, (_, form) in columns.items()]
        lines.append([size.upper(), preset, *cells])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def plot(rows: Rows, peers: Collection[str], path: Path) -> None:
    """A column for each model: KL against size, and against speed."""
    import matplotlib.pyplot as plt

    sizes, presets = (list(dict.fromkeys(key[part] for key in rows)) for part in (0, 1))
    if not sizes:
        return
    plt.rcParams["svg.fonttype"] = "none"
    figure, grid = plt.subplots(
        2, len(sizes), figsize=(3 + 2.6 * len(sizes), 7), layout="constrained", sharey=True, squeeze=False
    )
    legend = {}
    for (size, preset), row in rows.items():
        figures, index = _figures(row), presets.index(preset)
        style = {"marker": _MARKERS[index], "color": f"C{index}"}
        if preset in peers:
            style |= {"color": "black", "fillstyle": "none"}
        for axes, key in zip(grid[:, sizes.index(size)], ("megabytes", "speed"), strict=True):
            if all(point := (figures[key], figures.get("mean_kl"))):
                (legend[f"llama.cpp {preset}" if preset in peers else preset],) = axes.plot(
                    *point, ls="", **style
                )
    for size, (top, bottom) in zip(sizes, grid.T, strict=True):
        top.set(title=f"SmolLM2-{size.upper()}", xlabel="weights, MB")
        bottom.set(xlabel="decode, tokens/s")
    for axes in grid.flat:
        axes.set(yscale="log")
        axes.grid(color="#eee")
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("mean KL from fp32 on WikiText-2 (lower is better)", size="medium")
    figure.legend(legend.values(), legend, loc="outside right center", frameon=False)
    figure.savefig(path)
