"""The flags that several verbs share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchchat.models.artifact.routes import ROUTES
from torchchat.models.sampling.settings import Sampling

_MODEL_OPTIONS = (
    *("checkpoint_path", "gguf_path", "params_path", "params_table", "tokenizer_path", "adapter_path"),
    *("model_directory", "hf_token", "random_weights"),
    *("device", "dtype", "quantize", "max_seq_length", "threads"),
)
_RUN_OPTIONS = (*(route.keyword for route in ROUTES), "compile", "compile_prefill", "sequential_prefill")
_SPECULATION_OPTIONS = ("speculate", "speculate_k", "draft_checkpoint_path", "draft_quantize")
_SAMPLING_MEANINGS = {
    "temperature": "0 is greedy",
    "top_k": "keep the likeliest X tokens; 0 keeps all",
    "top_p": "keep the likeliest tokens that add up to X",
    "min_p": "drop tokens less than X times as likely as the best",
    "repetition_penalty": "above 1, discourages tokens that have appeared",
}


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords that `load` and `export` share."""
    return {name: getattr(args, name) for name in _MODEL_OPTIONS}


def run_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords that only `load` takes."""
    return {name: getattr(args, name) for name in _RUN_OPTIONS}


def speculation_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `load` that `speculation_flags` gave, if the verb has them."""
    return {name: getattr(args, name) for name in _SPECULATION_OPTIONS if name in args}


def sampling_settings(args: argparse.Namespace) -> Sampling:
    return Sampling(**{name: getattr(args, name) for name in _SAMPLING_MEANINGS})


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def cache_flags(add: Callable[..., object]) -> None:
    add(
        "--model-directory",
        type=Path,
        metavar="FOLDER",
        help="where models are kept (TORCHCHAT_MODELDIR, or the Hub cache)",
    )
    add("--hf-token", metavar="TOKEN", help="the Hub token, for gated models (HF_TOKEN)")


def model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("model", nargs="?", metavar="MODEL", help="an alias such as smollm2, a Hub id, a folder or a GGUF")
    add("--checkpoint-path", metavar="PATH", help="a .safetensors, .bin, .pth, .pt or .gguf, or its folder")
    add("--gguf-path", metavar="FILE", help="a GGUF, with its own tokenizer and chat template")
    add("--params-path", metavar="FILE", help="a config.json or params.json")
    add("--params-table", metavar="NAME", help="a known model's sizes: 7B, Meta-Llama-3-8B, stories15M, ...")
    add("--adapter-path", metavar="PATH", help="a PEFT LoRA's folder, merged before quantizing")
    add("--tokenizer-path", metavar="PATH", help="a tokenizer.json or tokenizer.model, or its folder")
    cache_flags(add)
    add("--random-weights", action="store_true", help="the architecture with seeded noise; downloads nothing")
    add("--device", help="cpu, cuda, cuda:N or fast (TORCHCHAT_DEVICE, or fast)")
    add("--dtype", help="fp32, fp16, bf16 or fast (TORCHCHAT_PRECISION, or fast, which is bf16)")
    add("--quantize", metavar="RECIPE", help="JSON, a file of it, or a shipped recipe's name")
    add(
        "--max-seq-length",
        type=count,
        metavar="N",
        help="the context length (the model's own, at most 8192)",
    )
    add("--threads", type=count, metavar="N", help="CPU threads (OMP_NUM_THREADS, or the usable cores)")


def run_flags(parser: argparse.ArgumentParser) -> None:
    model_flags(parser)
    add = parser.add_argument_group("how it runs").add_argument
    for route in ROUTES:
        add(route.flag, metavar="FILE", help=f"the {route.suffix} to run; the flags above must agree with it")
    add("--compile", action="store_true", help="decode through torch.compile")
    add("--compile-prefill", action="store_true", help="also read prompts through torch.compile")
    add("--sequential-prefill", action="store_true", help="read one prompt token a call")


def speculation_flags(parser: argparse.ArgumentParser, default: str = "auto") -> None:
    add = parser.add_argument_group("speculation, which changes the speed and not the text").add_argument
    add(
        "--speculate",
        choices=("auto", "lookup", "off"),
        help=f"verify drafts where they pay, whenever the text gives one, or never ({default})",
    )
    add("--speculate-k", type=count, metavar="N", help="the most tokens in a draft (15, or 5 from a model)")
    add("--draft-checkpoint-path", metavar="PATH", help="draft with this smaller model or artifact")
    add("--draft-quantize", metavar="RECIPE", help="the draft model's recipe")


def batch_flag(add: Callable[..., object], meaning: str) -> None:
    add("--max-batch-size", type=count, metavar="N", help=meaning)


def sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--seed", type=int, metavar="N", help="makes the text repeatable")
    for field, meaning in _SAMPLING_MEANINGS.items():
        default = getattr(Sampling, field)
        flag = f"--{field.replace('_', '-')}"
        add(flag, type=type(default), default=default, metavar="X", help=f"{meaning} ({default})")
