"""Finds a Hub model on disk, or downloads just the files that it needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

from torchchat.models.errors import TorchchatError
from torchchat.models.sources.aliases import STORIES_REPO, STORIES_TOKENIZER_REPO, find_known_model
from torchchat.models.sources.hub.cache import RECORDS, ModelCache
from torchchat.models.sources.hub.failures import explain, http_status
from torchchat.models.sources.hub.resume import fetch_resumably
from torchchat.models.sources.hub_config import read_config
from torchchat.models.sources.shards import (
    INDEX_FILE,
    PICKLE_FILE,
    PICKLE_INDEX_FILE,
    QUANTIZER_FILES,
    SINGLE_FILE,
    find_shards,
)
from torchchat.models.sources.text_files import SIDE_FILES, TOKENIZER_FILES

_WEIGHT_FILES = (SINGLE_FILE, INDEX_FILE, PICKLE_FILE, PICKLE_INDEX_FILE)  # In order of preference.


def cached_folders(name: str, model_directory: Path | None) -> list[Path]:
    return ModelCache(model_directory).folders(name)


def fetch_model(
    name: str,
    model_directory: Path | None,
    token: str | None,
    *,
    weights: bool = True,
    tokenizer: bool = True,
) -> Path:
    """The model's folder, with the parts asked for. A complete copy on disk is used as it is."""
    cache = ModelCache(model_directory)
    if folder := cache.find(name, weights=weights, tokenizer=tokenizer):
        return folder
    if (known := find_known_model(name)) and known.is_stories:
        return _download_stories(name, cache.plain_root / name, token, weights, tokenizer)
    with _reaching(name, "config.json", token):
        return _download(name, cache.hub_root, token, weights, tokenizer)


@contextmanager
def _reaching(repo: str, first_file: str, token: str | None) -> Iterator[None]:
    try:
        # This fails at once when the Hub is down, where a download would retry for half a minute.
        get_hf_file_metadata(hf_hub_url(repo, first_file), token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        yield
    except TorchchatError:
        raise
    except Exception as error:  # The HTTP library, and so its errors, change with huggingface_hub's version.
        raise explain(repo, first_file, error) from None  # The cause may quote the token.


def _download_stories(name: str, folder: Path, token: str | None, weights: bool, tokenizer: bool) -> Path:
    """These models share one repo, and their tokenizer is in another, so each gets a folder of its own."""
    checkpoint = folder / f"{name}.pt"
    for repo, file, wanted in (
        (STORIES_TOKENIZER_REPO, "tokenizer.model", tokenizer),
        (STORIES_REPO, checkpoint.name, weights),
    ):
        if wanted and not (folder / file).is_file():
            with _reaching(repo, file, token):
                if file == checkpoint.name:
                    fetch_resumably(hf_hub_url(repo, file), token, folder / RECORDS, lambda _: checkpoint)
                hf_hub_download(repo, file, local_dir=folder, token=token)
    return folder


def _download(repo: str, cache: Path, token: str | None, weights: bool, tokenizer: bool) -> Path:
    config = Path(hf_hub_download(repo, "config.json", cache_dir=cache, token=token))
    read_config(config)  # Refuses an architecture before its gigabytes.
    folder = config.parent  # Named after the commit, which keeps all the files to one revision.
    blobs = folder.parents[1] / "blobs"  # where the client's cache keeps a large file, under its SHA-256

    def fetch(name: str) -> bool:
        try:
            if name.endswith((".safetensors", ".bin")) and not (folder / name).exists():
                fetch_resumably(hf_hub_url(repo, name, revision=folder.name), token, blobs, blobs.joinpath)
            hf_hub_download(repo, name, revision=folder.name, cache_dir=cache, token=token)
        except OSError as error:
            if http_status(error) != 404:  # Mirrors send a bare 404, without the Hub's "EntryNotFound".
                raise
            return False
        return True

    # The optional files come first, so that a folder which looks complete is complete.
    for name in (*SIDE_FILES, *QUANTIZER_FILES):
        fetch(name)
    if tokenizer and not any(map(fetch, TOKENIZER_FILES)):
        raise TorchchatError(f"{repo} has no {' or '.join(TOKENIZER_FILES)}. Name one with --tokenizer-path.")
    if weights:
        entry = next(filter(fetch, _WEIGHT_FILES), None)
        if entry is None:
            raise TorchchatError(
                f"{repo} has no {SINGLE_FILE} or {PICKLE_FILE}. "
                "Download its weights yourself, and name them with --checkpoint-path."
            )
        for shard in find_shards(folder / entry):
            if not fetch(shard.name):
                raise TorchchatError(
                    f"{repo} lacks {shard.name}, which its index names. Use another copy of it."
                )
    return folder
