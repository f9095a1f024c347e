"""The verbs and their flags. A flag's name is also its keyword in the Python API."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torchchat.models.errors import TorchchatError
from torchchat.models.sampling.settings import Sampling
from torchchat.runner.cli.unsupported import VERBS, add_unsupported_flags, refusal

_MODEL_OPTIONS = (
    *("checkpoint_path", "gguf_path", "params_path", "params_table", "tokenizer_path", "adapter_path"),
    *("model_directory", "hf_token", "random_weights"),
    *("device", "dtype", "quantize", "max_seq_length", "threads"),
)
_RUN_OPTIONS = ("dso_path", "compile", "compile_prefill", "sequential_prefill")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TorchchatError(f"{message}. See `{self.prog} --help`.")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    if argv and argv[0] in VERBS:
        raise refusal(f"`{argv[0]}`", VERBS[argv[0]])
    parser = _Parser(prog="torchchat", description="Compile an open LLM into one file, and run it.")
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    for name, add_flags, summary in (
        ("export", _export_flags, "compile a model into one self-contained .so"),
        ("generate", _generate_flags, "complete a prompt with an artifact or a model"),
        ("inspect", _inspect_flags, "print an artifact's manifest"),
        ("bench", _bench_flags, "measure speed and memory"),
        ("download", _cached_model_flags, "fetch a model's files"),
        ("list", _list_flags, "show the aliases, and the models on disk"),
        ("where", _cached_model_flags, "print a downloaded model's folder"),
        ("remove", _cached_model_flags, "delete a downloaded model"),
    ):
        verb = verbs.add_parser(name, help=summary, description=summary, usage="%(prog)s [MODEL] [options]")
        verb.set_defaults(module="cache" if add_flags in (_cached_model_flags, _list_flags) else name)
        add_flags(verb)
        verb.add_argument("-v", "--verbose", action="store_true", help="print detail and tracebacks")
        add_unsupported_flags(verb)
    args, unknown = parser.parse_known_args(argv or ["--help"])
    if unknown:
        verbs.choices[args.verb].error(f"unrecognized arguments: {' '.join(unknown)}")
    return args


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords that `load` and `export` share."""
    return {name: getattr(args, name) for name in _MODEL_OPTIONS}


def run_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords that only `load` takes."""
    return {name: getattr(args, name) for name in _RUN_OPTIONS}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _stop_string(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("cannot be empty")
    return text


def _cache_flags(add: Callable[..., object]) -> None:
    add(
        "--model-directory",
        type=Path,
        metavar="FOLDER",
        help="where models are kept (TORCHCHAT_MODELDIR, or the Hub cache)",
    )
    add("--hf-token", metavar="TOKEN", help="the Hub token, for gated models (HF_TOKEN)")


def _cached_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [options]"
    parser.add_argument("model", metavar="MODEL", help="an alias such as smollm2, or a Hub id")
    _cache_flags(parser.add_argument)


def _list_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    _cache_flags(parser.add_argument)


def _model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("model", nargs="?", metavar="MODEL", help="an alias such as smollm2, a Hub id, a folder or a GGUF")
    add("--checkpoint-path", metavar="PATH", help="a .safetensors, .bin, .pth, .pt or .gguf, or its folder")
    add("--gguf-path", metavar="FILE", help="a GGUF, with its own tokenizer and chat template")
    add("--params-path", metavar="FILE", help="a config.json or params.json")
    add("--params-table", metavar="NAME", help="a known model's sizes: 7B, Meta-Llama-3-8B, stories15M, ...")
    add("--adapter-path", metavar="PATH", help="a PEFT LoRA's folder, merged before quantizing")
    add("--tokenizer-path", metavar="PATH", help="a tokenizer.json or tokenizer.model, or its folder")
    _cache_flags(add)
    add("--random-weights", action="store_true", help="the architecture with seeded noise; downloads nothing")
    add("--device", help="cpu, cuda, cuda:N or fast (TORCHCHAT_DEVICE, or fast)")
    add("--dtype", help="fp32, fp16, bf16 or fast (TORCHCHAT_PRECISION, or fast, which is bf16)")
    add("--quantize", metavar="RECIPE", help="JSON, a file of it, or a shipped recipe's name")
    add(
        "--max-seq-length",
        type=_count,
        metavar="N",
        help="the context length (the model's own, at most 8192)",
    )
    add("--threads", type=_count, metavar="N", help="CPU threads (OMP_NUM_THREADS, or the usable cores)")


def _run_flags(parser: argparse.ArgumentParser) -> None:
    _model_flags(parser)
    add = parser.add_argument_group("how it runs").add_argument
    add("--dso-path", metavar="FILE", help="the artifact to run; the flags above must then agree with it")
    add("--compile", action="store_true", help="decode through torch.compile")
    add("--compile-prefill", action="store_true", help="also read prompts through torch.compile")
    add("--sequential-prefill", action="store_true", help="read one prompt token a call")


def _export_flags(parser: argparse.ArgumentParser) -> None:
    _model_flags(parser)
    add = parser.add_argument_group("the artifact").add_argument
    add("--output-dso-path", required=True, metavar="FILE", help="the file to write")
    add("--dynamic-shapes", action="store_true", help="let stock PyTorch pass any number of tokens a call")


def _generate_flags(parser: argparse.ArgumentParser) -> None:
    _run_flags(parser)
    group = parser.add_argument_group("the text")
    add = group.add_mutually_exclusive_group().add_argument
    add("--prompt", metavar="TEXT", help="completed as it is (Hello, my name is)")
    add("--prompt-file", metavar="FILE", help="the prompt, in UTF-8; - is stdin")
    add = group.add_argument
    add("--apply-chat-template", action="store_true", help="send the prompt as a user's message")
    add("--max-new-tokens", type=_count, default=200, metavar="N", help="for each sample (%(default)s)")
    add("--num-samples", type=_count, default=1, metavar="N", help="completions of the prompt (%(default)s)")
    add(
        "--stop",
        type=_stop_string,
        action="append",
        default=[],
        metavar="TEXT",
        help="end before it; repeatable",
    )
    add("--ignore-eos", action="store_true", help="go on past the model's end-of-sequence token")
    add("--json", action="store_true", help="print only JSON, a line for each sample")
    add("--profile", metavar="PATH", help="write a Chrome trace of the last sample to PATH.json")
    add = parser.add_argument_group("sampling").add_argument
    add("--seed", type=int, metavar="N", help="makes the text repeatable")
    for field, meaning in (
        ("temperature", "0 is greedy"),
        ("top_k", "keep the likeliest X tokens; 0 keeps all"),
        ("top_p", "keep the likeliest tokens that add up to X"),
        ("min_p", "drop tokens less than X times as likely as the best"),
        ("repetition_penalty", "above 1, discourages tokens that have appeared"),
    ):
        default = getattr(Sampling, field)
        flag = f"--{field.replace('_', '-')}"
        add(flag, type=type(default), default=default, metavar="X", help=f"{meaning} ({default})")


def _inspect_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [options]"
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="an artifact")
    add("--dso-path", type=Path, metavar="FILE", help="the same")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _bench_flags(parser: argparse.ArgumentParser) -> None:
    _run_flags(parser)
    add = parser.add_argument_group("the experiment").add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "N"}
    add("--prompt-tokens", type=_count, help="the prompt lengths to read (512)", **several)
    add("--depth", type=int, help="also decode after this many tokens of context", **several)
    add("--max-new-tokens", type=_count, metavar="N", help="the tokens of each decode run (128)")
    add("--repeats", type=_count, default=5, metavar="N", help="runs behind each median (%(default)s)")
    add(
        "--compare", action="store_true", help="run eager, compile, static and dynamic, each in a new process"
    )
    add("--json", action="store_true", help="print JSON, which --baseline reads")
    add("--baseline", type=Path, metavar="FILE", help="exit 1 if a figure is worse than in this report")
    add("--tolerance", type=float, metavar="SHARE", help="how much worse is allowed (0.1, which is 10%%)")
