"""Opens a model from an alias, a Hub id, a folder or separate files."""

from dataclasses import dataclass, replace
from pathlib import Path

from torchchat.models.config import ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.checkpoint import open_checkpoint
from torchchat.models.sources.hub_config import read_config
from torchchat.models.sources.identity import NamedModel, architecture_difference, folder_name, identify
from torchchat.models.sources.shards import find_shards
from torchchat.models.sources.text_files import find_tokenizer, read_text_assets
from torchchat.models.sources.weights import RandomWeights, Weights
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.kinds.raw_bytes import byte_assets
from torchchat.models.text.tokenizer import load_tokenizer

__all__ = ["ModelSource", "Weights", "open_model"]


@dataclass(frozen=True)
class ModelSource:
    name: str  # A Hub id or a folder's own name, never a path, as artifacts store it.
    config: ModelConfig
    weights: Weights
    text: TextAssets
    random_weights: bool


def open_model(
    model: str | None = None,
    *,
    checkpoint_path: Path | None = None,
    params_path: Path | None = None,
    tokenizer_path: Path | None = None,
    model_directory: Path | None = None,
    hf_token: str | None = None,
    random_weights: bool = False,
) -> ModelSource:
    """Checks a model without loading its weights.

    Each part comes from its own path, else from beside the checkpoint, else from `model`.
    """
    paths = {
        "--checkpoint-path": checkpoint_path,
        "--params-path": params_path,
        "--tokenizer-path": tokenizer_path,
    }
    for flag, path in paths.items():
        if path and not path.exists():
            raise TorchchatError(f"{flag} {path} does not exist. Check the path.")
    named = identify(model) if model is not None else None
    if checkpoint_path:
        find_shards(checkpoint_path)  # Refuses other formats before anything is fetched for them.
        beside = _folder_of(checkpoint_path)
        name = folder_name(beside)
        params_path = params_path or (beside / "config.json" if (beside / "config.json").is_file() else None)
        tokenizer_path = tokenizer_path or (None if random_weights else find_tokenizer(beside))
    elif named:
        name = named.name
    elif params_path and random_weights:
        name = folder_name(params_path.parent)
    else:
        raise TorchchatError("Name a model, such as smollm2, or pass --checkpoint-path.")
    if not named and not params_path:
        raise TorchchatError(
            f"There is no config.json beside {checkpoint_path}. Name one with --params-path."
        )

    config = read_config(params_path) if params_path else None
    if config and checkpoint_path and named and named.known:
        _check_alias(named.name, named.known.config, config)
    if random_weights:
        return _open_random(name, config or _offline_config(named, model_directory), tokenizer_path)

    if named and not (checkpoint_path and tokenizer_path and (config or named.known)):
        folder = named.folder or _fetch(
            named, model_directory, hf_token, not checkpoint_path, not tokenizer_path
        )
        checkpoint_path = checkpoint_path or folder
        tokenizer_path = tokenizer_path or folder
        params_path = params_path or folder / "config.json"
        config = config or read_config(params_path)
    assert checkpoint_path is not None
    weights, config = open_checkpoint(checkpoint_path, config or _offline_config(named, model_directory))
    beside = _folder_of(checkpoint_path)
    tokenizer_path = tokenizer_path or beside
    stop_files = [folder / "generation_config.json" for folder in (beside, _folder_of(tokenizer_path))]
    text = read_text_assets(tokenizer_path, config.vocab_size, [*filter(None, [params_path]), *stop_files])
    return ModelSource(name, config, weights, text, random_weights=False)


def _open_random(name: str, config: ModelConfig, tokenizer_path: Path | None) -> ModelSource:
    if tokenizer_path:
        # Noise would hit EOS at arbitrary points, and cut a benchmark short.
        text = replace(read_text_assets(tokenizer_path, config.vocab_size), stop_ids=())
    else:
        text = byte_assets(config.vocab_size)
        load_tokenizer(text)  # Refuses a vocabulary too small for bytes.
    return ModelSource(name, config, RandomWeights(config), text, random_weights=True)


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _check_alias(name: str, expected: ModelConfig, config: ModelConfig) -> None:
    if difference := architecture_difference(config, expected):
        raise TorchchatError(f"The checkpoint is not a {name} ({difference}). Leave the model's name out.")


def _offline_config(named: NamedModel | None, model_directory: Path | None) -> ModelConfig:
    assert named is not None
    if named.known:
        return named.known.config
    if named.folder:
        return read_config(named.folder / "config.json")
    from torchchat.models.sources.hub import cached_folders

    for folder in cached_folders(named.name, model_directory):
        return read_config(folder / "config.json")
    raise TorchchatError(
        f"--random-weights downloads nothing, and {named.name} is not built in or cached. "
        "Use an alias, or name its config.json with --params-path."
    )


def _fetch(
    named: NamedModel, directory: Path | None, token: str | None, weights: bool, tokenizer: bool
) -> Path:
    if named.known and not named.known.has_safetensors:
        raise TorchchatError(
            f"{named.name} is published only as PyTorch pickles, which are not supported. Pass safetensors "
            "with --checkpoint-path and a tokenizer with --tokenizer-path, or use --random-weights."
        )
    from torchchat.models.sources.hub import fetch_model  # Folders and random weights skip this import.

    return fetch_model(named.name, directory, token, weights=weights, tokenizer=tokenizer)
