"""The `bench` verb."""

import argparse
import json
import sys

from torchchat.models.errors import TorchchatError
from torchchat.runner.bench.baseline import Baseline
from torchchat.runner.bench.report import Report
from torchchat.runner.cli.flags.common import speculation_options
from torchchat.runner.cli.verbs.bench_table import format_reports
from torchchat.runner.cli.verbs.compare import compare_modes


def run(args: argparse.Namespace) -> int:
    if args.tolerance is not None and args.baseline is None:
        raise TorchchatError("--tolerance needs --baseline, a file that `bench --json` printed.")
    if min(args.depth, default=0) < 0:
        raise TorchchatError(f"--depth is {min(args.depth)}, but must be 0 or more.")
    if args.max_new_tokens == 1:
        raise TorchchatError("--max-new-tokens must be at least 2, as decoding starts after the first token.")
    if not any(speculation_options(args).values()):
        args.speculate = "off"
    if args.compare:
        reports = compare_modes(args)
        print(json.dumps(reports, indent=2) if args.json else format_reports(reports))
        return 0

    baseline = None if args.baseline is None else Baseline(args.baseline, args.tolerance)
    report = _measure(args, baseline)
    print(json.dumps(report, indent=2) if args.json else format_reports([report]), flush=True)
    if baseline is None:
        return 0
    regressions = baseline.regressions(report)
    print("\n".join(regressions) or f"No regression against {args.baseline}.", file=sys.stderr)
    return 1 if regressions else 0


def _measure(args: argparse.Namespace, baseline: Baseline | None) -> Report:
    """Imports torch, which --compare leaves to its child processes."""
    from torchchat.runner.bench.measure import benchmark
    from torchchat.runner.cli.loading import load_model

    return benchmark(
        lambda: load_model(args), args.prompt_tokens, args.depth, args.max_new_tokens, args.repeats, baseline
    )
