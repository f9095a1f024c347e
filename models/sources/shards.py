"""Which safetensors files make up a checkpoint."""

from pathlib import Path

from torchchat.models.errors import TorchchatError
from torchchat.models.json_files import read_json_object

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def find_shards(checkpoint: Path) -> list[Path]:
    """The files of a checkpoint given as a file or a folder. Those that an index names may be absent."""
    if checkpoint.name == INDEX_FILE:
        return [checkpoint.with_name(name) for name in _indexed_names(checkpoint)]
    if not checkpoint.is_dir():
        if checkpoint.suffix in (".pth", ".pt", ".bin", ".gguf"):
            raise TorchchatError(
                f"{checkpoint}: {checkpoint.suffix} checkpoints are not supported. Use safetensors."
            )
        return [checkpoint]
    if (checkpoint / SINGLE_FILE).is_file():
        return [checkpoint / SINGLE_FILE]
    if (checkpoint / INDEX_FILE).is_file():
        return find_shards(checkpoint / INDEX_FILE)
    return sorted(checkpoint.glob("*.safetensors"))


def _indexed_names(index: Path) -> list[str]:
    weight_map = read_json_object(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(
        isinstance(n, str) and Path(n).name == n and n.endswith(".safetensors") for n in names
    ):
        raise TorchchatError(f"{index} must map tensors to safetensors files beside it. Download it again.")
    return sorted(set(names))
