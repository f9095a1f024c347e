"""The models on disk: in the Hub client's cache, or as plain folders, which is how torchchat keeps them."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import constants, scan_cache_dir, try_to_load_from_cache

from torchchat.models.errors import TorchchatError
from torchchat.models.sources.aliases import KNOWN_MODELS, find_known_model
from torchchat.models.sources.hub_config import read_config
from torchchat.models.sources.shards import ENTRY_FILES, find_shards
from torchchat.models.sources.text_files import find_tokenizer

RECORDS = Path(".cache", "huggingface")  # the Hub client's own, inside a plain folder


@dataclass(frozen=True)
class CachedModel:
    name: str
    complete: bool
    size: int


class ModelCache:
    """Models go by their Hub id, or by a stories model's name. Nothing here uses the network."""

    def __init__(self, model_directory: Path | None) -> None:
        chosen = model_directory or os.getenv("TORCHCHAT_MODELDIR")
        self.hub_root = Path(chosen or constants.HF_HUB_CACHE).expanduser().absolute()
        self.plain_root = self.hub_root if chosen else Path.home() / ".torchchat" / "model-cache"

    def folders(self, name: str) -> list[Path]:
        """Those that hold at least some of a model, and say what its architecture is."""
        try:
            config = try_to_load_from_cache(name, "config.json", cache_dir=self.hub_root)
        except ValueError as error:
            raise TorchchatError(
                f"{name!r} is not a valid Hub id or an existing folder. Check the name."
            ) from error
        folders = [Path(config).parent] if isinstance(config, str) else []
        plain = self.plain_root / name
        if (plain / "config.json").is_file() or (plain.is_dir() and find_known_model(name)):
            folders.append(plain)
        return folders

    def find(self, name: str, *, weights: bool = True, tokenizer: bool = True) -> Path | None:
        """The folder that has all of the parts asked for."""
        for folder in self.folders(name):
            if (not weights or _has_weights(folder, name)) and (not tokenizer or find_tokenizer(folder)):
                return folder
        return None

    def models(self) -> list[CachedModel]:
        """Those that we can run. The Hub client's cache is shared, and may hold any other kind."""
        names = {model.name for model in KNOWN_MODELS if self._places(model.name)}
        names |= {"/".join(path.name.split("--")[1:]) for path in self.hub_root.glob("models--*--*")}
        names |= {"/".join(path.parts[-3:-1]) for path in self.plain_root.glob("*/*/config.json")}
        return [
            CachedModel(name, self._is_complete(name), _size(self._places(name)))
            for name in sorted(names, key=str.lower)
            if self._is_supported(name)
        ]

    def remove(self, name: str) -> int:
        """Deletes each copy of a model that was downloaded, and gives their size."""
        places = self._places(name)
        if not places:
            raise TorchchatError(f"{name} is not downloaded. `torchchat list` shows the models that are.")
        repo, plain = self._hub_place(name), self.plain_root / name
        downloaded = [repo] if repo.is_dir() and not repo.is_symlink() else []
        downloaded += self._plain_downloads(plain, name)
        if not downloaded:
            raise TorchchatError(
                f"{places[0]} is a folder or a link of your own, which torchchat never deletes. "
                "Delete it yourself if you mean to."
            )
        size = _size(downloaded)
        if repo in downloaded:
            self._release_shared_files(name)
        for path in filter(Path.exists, downloaded):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if plain / RECORDS in downloaded:
            for folder in (plain / RECORDS).parent, plain:
                with suppress(OSError):  # it holds something of the user's
                    folder.rmdir()
        return size

    def _hub_place(self, name: str) -> Path:
        return self.hub_root / f"models--{name.replace('/', '--')}"

    def _places(self, name: str) -> list[Path]:
        return [place for place in (self._hub_place(name), self.plain_root / name) if place.is_dir()]

    def _plain_downloads(self, folder: Path, name: str) -> list[Path]:
        """Only stories models are fetched into a plain folder, where the Hub client records each file."""
        known, records = find_known_model(name), folder / RECORDS
        linked = records.resolve() != self.plain_root.resolve() / name / RECORDS
        if linked or not (known and known.is_stories and records.is_dir()):
            return []
        files = (f"{name}.pt", "tokenizer.model")
        return [
            *(folder / file for file in files if (records / "download" / f"{file}.metadata").exists()),
            records,
        ]

    def _release_shared_files(self, name: str) -> None:
        """The client may store a file once for several repos, and only it knows which still need it."""
        cache = scan_cache_dir(self.hub_root)
        # It finds a revision by its commit alone, which a fork shares.
        repos = frozenset(repo for repo in cache.repos if repo.repo_path.name == self._hub_place(name).name)
        commits = [revision.commit_hash for repo in repos for revision in repo.revisions]
        replace(cache, repos=repos).delete_revisions(*commits).execute()

    def _is_supported(self, name: str) -> bool:
        if (known := find_known_model(name)) and known.name == name:
            return True
        try:
            return any(read_config(folder / "config.json") for folder in self.folders(name))
        except TorchchatError:
            return False

    def _is_complete(self, name: str) -> bool:
        try:
            return self.find(name) is not None
        except TorchchatError:  # a damaged index, which opening the model explains
            return False


def _has_weights(folder: Path, name: str) -> bool:
    """Shards with no index to count them may be only some of the model."""
    named = any((folder / file).is_file() for file in (*ENTRY_FILES, f"{name}.pt"))
    return named and all(shard.is_file() for shard in find_shards(folder))


def _size(places: list[Path]) -> int:
    files = {path.resolve() for place in places for path in (place, *place.rglob("*")) if path.is_file()}
    return sum(file.stat().st_size for file in files)
