"""Opens a model from an alias, a Hub id, a folder or separate files."""

from dataclasses import dataclass, replace
from pathlib import Path

from torchchat.models.config import ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.checkpoint import open_checkpoint
from torchchat.models.sources.formats.files import read_checkpoint
from torchchat.models.sources.formats.lora import Adapter
from torchchat.models.sources.identity import folder_name, identify
from torchchat.models.sources.parts import Parts, refuse_both
from torchchat.models.sources.text_files import read_text_assets
from torchchat.models.sources.weights import RandomWeights, Weights
from torchchat.models.text.assets import TextAssets
from torchchat.models.text.kinds.raw_bytes import byte_assets
from torchchat.models.text.tokenizer import load_tokenizer

__all__ = ["ModelSource", "Weights", "open_model"]


@dataclass(frozen=True)
class ModelSource:
    name: str  # A Hub id, or a folder's or a GGUF's own name, never a path, as artifacts store it.
    config: ModelConfig
    weights: Weights
    text: TextAssets
    random_weights: bool
    adapter: str | None = None  # the name of the one that is merged into `weights`
    file_flags: tuple[str, ...] = ()  # those that named its files


def open_model(
    model: str | None = None,
    *,
    checkpoint_path: Path | None = None,
    gguf_path: Path | None = None,
    params_path: Path | None = None,
    params_table: str | None = None,
    tokenizer_path: Path | None = None,
    adapter_path: Path | None = None,
    model_directory: Path | None = None,
    hf_token: str | None = None,
    random_weights: bool = False,
) -> ModelSource:
    """Checks a model without loading its weights.

    Each part comes from its own option, else from within or beside the checkpoint, else from `model`.
    """
    if model is not None and model.endswith(".gguf"):
        refuse_both("a GGUF as the model", model, "--gguf-path", gguf_path)
        gguf_path, model = Path(model).expanduser(), None
    refuse_both("a GGUF", gguf_path, "--checkpoint-path", checkpoint_path)
    refuse_both("--params-path", params_path, "--params-table", params_table)
    refuse_both("--random-weights", random_weights, "--adapter-path", adapter_path)
    paths = {
        "--checkpoint-path": checkpoint_path,
        "--gguf-path": gguf_path,
        "--params-path": params_path,
        "--tokenizer-path": tokenizer_path,
        "--adapter-path": adapter_path,
    }
    flags = tuple(flag for flag, path in paths.items() if path)
    for flag, path in paths.items():
        if path and not path.exists():
            raise TorchchatError(f"{flag} {path} does not exist. Check the path.")
    named = identify(model) if model is not None else None
    own_path = gguf_path or checkpoint_path
    if not (named or own_path or (random_weights and (params_path or params_table))):
        raise TorchchatError("Name a model, such as smollm2, or pass --checkpoint-path.")
    adapter = Adapter(adapter_path) if adapter_path else None
    checkpoint = read_checkpoint(own_path, is_gguf=gguf_path is not None) if own_path else None
    parts = Parts(named, params_path, params_table, tokenizer_path, model_directory, hf_token)
    name = parts.name(checkpoint)
    if random_weights:
        source = _open_random(name, parts.config(checkpoint, may_download=False), tokenizer_path)
        return replace(source, file_flags=flags)

    if checkpoint is None:
        if params_path or params_table:
            parts.config(None, may_download=False)  # A mistake is refused before a download.
        checkpoint = read_checkpoint(parts.named_folder(weights=True))
    weights, config = open_checkpoint(checkpoint, parts.config(checkpoint, own=bool(own_path)), adapter)
    text = parts.text(checkpoint, config.vocab_size)
    return ModelSource(
        name, config, weights, text, False, folder_name(adapter.folder) if adapter else None, flags
    )


def _open_random(name: str, config: ModelConfig, tokenizer_path: Path | None) -> ModelSource:
    if tokenizer_path:
        # Noise would hit EOS at arbitrary points, and cut a benchmark short.
        text = replace(read_text_assets(tokenizer_path, config.vocab_size), stop_ids=())
    else:
        text = byte_assets(config.vocab_size)
        load_tokenizer(text)  # Refuses a vocabulary too small for bytes.
    return ModelSource(name, config, RandomWeights(config), text, random_weights=True)
