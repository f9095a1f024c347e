"""Finds a Hub model on disk, or downloads just the files that it needs."""

import os
from pathlib import Path

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import OfflineModeIsEnabled, RemoteEntryNotFoundError

from torchchat.models.errors import TorchchatError
from torchchat.models.sources.hub_config import read_config
from torchchat.models.sources.shards import INDEX_FILE, SINGLE_FILE, find_shards
from torchchat.models.sources.text_files import SIDE_FILES, TOKENIZER_FILES, find_tokenizer


def cached_folders(repo: str, model_directory: Path | None) -> list[Path]:
    """The folders on disk that hold at least this model's config.json. Never uses the network."""
    chosen = _chosen_directory(model_directory)
    folders = [(chosen or Path.home() / ".torchchat" / "model-cache") / repo]
    try:
        config = try_to_load_from_cache(repo, "config.json", cache_dir=chosen)
    except ValueError as error:
        raise TorchchatError(
            f"{repo!r} is not a valid Hub id or an existing folder. Check the name."
        ) from error
    if isinstance(config, str):
        folders.insert(0, Path(config).parent)
    return [folder for folder in folders if (folder / "config.json").is_file()]


def fetch_model(
    repo: str,
    model_directory: Path | None,
    token: str | None,
    *,
    weights: bool = True,
    tokenizer: bool = True,
) -> Path:
    """The model's folder, with the parts asked for. A complete copy on disk is used as it is."""
    for folder in cached_folders(repo, model_directory):
        if (not weights or _has_weights(folder)) and (not tokenizer or find_tokenizer(folder)):
            return folder
    try:
        return _download(repo, _chosen_directory(model_directory), token, weights, tokenizer)
    except TorchchatError:
        raise
    except Exception as error:  # The HTTP library, and so its errors, change with huggingface_hub's version.
        raise _explain(repo, error) from None  # The cause may quote the token.


def _chosen_directory(model_directory: Path | None) -> Path | None:
    chosen = model_directory or os.getenv("TORCHCHAT_MODELDIR")
    return Path(chosen).expanduser() if chosen else None


def _has_weights(folder: Path) -> bool:
    named = (folder / SINGLE_FILE).is_file() or (folder / INDEX_FILE).is_file()
    return named and all(shard.is_file() for shard in find_shards(folder))


def _download(repo: str, cache: Path | None, token: str | None, weights: bool, tokenizer: bool) -> Path:
    # This fails at once when the Hub is down, where a download would retry for half a minute.
    get_hf_file_metadata(hf_hub_url(repo, "config.json"), token=token)
    config = Path(hf_hub_download(repo, "config.json", cache_dir=cache, token=token))
    read_config(config)  # Refuses an architecture before its gigabytes.
    folder = config.parent  # Named after the commit, which keeps all the files to one revision.

    def fetch(name: str) -> bool:
        try:
            hf_hub_download(repo, name, revision=folder.name, cache_dir=cache, token=token)
        except OSError as error:
            if _status(error) != 404:  # Mirrors send a bare 404, without the Hub's "EntryNotFound".
                raise
            return False
        return True

    # The optional files come first, so that a folder which looks complete is complete.
    for name in SIDE_FILES:
        fetch(name)
    if tokenizer and not any(map(fetch, TOKENIZER_FILES)):
        raise TorchchatError(f"{repo} has no {' or '.join(TOKENIZER_FILES)}. Name one with --tokenizer-path.")
    if weights and not fetch(SINGLE_FILE):
        if not fetch(INDEX_FILE):
            raise TorchchatError(f"{repo} has no {SINGLE_FILE}, and other formats are not supported.")
        for shard in find_shards(folder):
            if not fetch(shard.name):
                raise TorchchatError(
                    f"{repo} lacks {shard.name}, which its index names. Use another copy of it."
                )
    return folder


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]


def _status(error: Exception) -> int | None:
    """The HTTP status behind an error, which the client often wraps in a cache miss."""
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response.status_code for response in responses if response is not None), None)


def _explain(repo: str, error: Exception) -> TorchchatError:
    status = _status(error)
    page = f"{constants.ENDPOINT}/{repo}"

    if isinstance(error, RemoteEntryNotFoundError):
        message = f"{repo} has no config.json. Name a repository in transformers' layout."
    elif status == 401:  # The Hub also gives this to a visitor who asks for a model that does not exist.
        message = (
            f"The Hub wants you to log in for {repo} (401). Check the name, then run `hf auth login`, "
            "set HF_TOKEN or pass --hf-token."
        )
    elif status == 403:
        message = f"You have no access to {repo} (403). Accept its licence at {page}, then try again."
    elif status == 404:
        message = f"There is no such model as {repo} on the Hub (404), and no such folder. Check the name."
    elif status:
        message = f"The Hub answered {status} for {repo}, which is not cached. Try again later."
    elif any(isinstance(cause, OfflineModeIsEnabled) for cause in _causes(error)):
        message = f"{repo} is not cached, and HF_HUB_OFFLINE keeps torchchat offline. Unset it to download."
    elif isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        message = f"Cannot store {repo}: {error}. Make room, or choose another folder with --model-directory."
    else:
        message = (
            f"Cannot download {repo} from {constants.ENDPOINT} ({type(error).__name__}): you may be offline. "
            "Try again when connected. Cached models, folders and --random-weights need no network."
        )
    return TorchchatError(message)
