"""The verbs `download`, `list`, `where` and `remove`. None of them loads torch."""

import argparse
import sys

from torchchat.models.errors import TorchchatError
from torchchat.models.machine.resources import format_bytes
from torchchat.models.sources.aliases import KNOWN_MODELS
from torchchat.models.sources.hub import fetch_model
from torchchat.models.sources.hub.cache import ModelCache
from torchchat.models.sources.identity import identify
from torchchat.runner.cli.table import format_table


def run(args: argparse.Namespace) -> int:
    {"download": _download, "list": _list, "where": _where, "remove": _remove}[args.verb](args)
    return 0


def _download(args: argparse.Namespace) -> None:
    name = _hub_name(args.model, "so there is nothing to download. Give an alias or a Hub id")
    print(f"{name} is in {fetch_model(name, args.model_directory, args.hf_token)}")


def _list(args: argparse.Namespace) -> None:
    aliases = {model.name: ", ".join(model.aliases) for model in KNOWN_MODELS}
    cached = {
        model.name: ("yes" if model.complete else "incomplete", format_bytes(model.size))
        for model in ModelCache(args.model_directory).models()
    }
    rows = [(name, aliases.get(name, ""), *cached.get(name, ())) for name in aliases | cached]
    print(format_table([("Model", "Aliases", "Downloaded", "Size"), *rows], text_columns=3))


def _where(args: argparse.Namespace) -> None:
    named, cache = identify(args.model), ModelCache(args.model_directory)
    folder = named.folder or cache.find(named.name)
    if folder is None:
        state = "only partly" if cache.folders(named.name) else "not"
        raise TorchchatError(f"{named.name} is {state} downloaded. Run `torchchat download {args.model}`.")
    print(folder.absolute())


def _remove(args: argparse.Namespace) -> None:
    name = _hub_name(args.model, "which torchchat never deletes. Delete it yourself if you mean to")
    cache = ModelCache(args.model_directory)
    print(f"Removed {name} ({format_bytes(cache.remove(name))})")
    for folder in cache.folders(name):
        print(f"Kept {folder}, which is your own.", file=sys.stderr)


def _hub_name(model: str, if_a_folder: str) -> str:
    named = identify(model)
    if named.folder:
        raise TorchchatError(f"{model} is a folder of your own, {if_a_folder}.")
    return named.name
