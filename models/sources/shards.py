"""Which files make up a checkpoint."""

import re
from pathlib import Path

from torchchat.models.errors import TorchchatError
from torchchat.models.json_files import read_json_object

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
PICKLE_FILE = "pytorch_model.bin"
PICKLE_INDEX_FILE = "pytorch_model.bin.index.json"
PICKLE_SUFFIXES = (".bin", ".pth", ".pt")
# Where older quantizers keep their settings, with the method of each.
QUANTIZER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# The usual names, in order of preference.
ENTRY_FILES = (SINGLE_FILE, INDEX_FILE, PICKLE_FILE, PICKLE_INDEX_FILE, "model.pth", "consolidated.00.pth")


def find_shards(checkpoint: Path) -> list[Path]:
    """The files of a checkpoint given as any one of them or as their folder. Some may be absent."""
    if checkpoint.is_dir():
        return _in_folder(checkpoint)
    if checkpoint.name.endswith(".index.json"):
        return [checkpoint.with_name(name) for name in _indexed_names(checkpoint)]
    if re.fullmatch(r"consolidated\.\d\d\.pth", checkpoint.name):
        count = len(list(checkpoint.parent.glob("consolidated.[0-9][0-9].pth")))
        return [checkpoint.with_name(f"consolidated.{i:02}.pth") for i in range(count)]
    if split := re.fullmatch(r"(.+)-\d{5}-of-(\d{5})\.gguf", checkpoint.name):
        numbers = range(1, int(split[2]) + 1)
        return [checkpoint.with_name(f"{split[1]}-{i:05}-of-{split[2]}.gguf") for i in numbers]
    return [checkpoint]


def _in_folder(folder: Path) -> list[Path]:
    usual = [find_shards(folder / name) for name in ENTRY_FILES if (folder / name).is_file()]
    if usual:  # torchchat deletes the shards that it has converted, and leaves their index.
        return next((shards for shards in usual if all(map(Path.is_file, shards))), usual[0])
    if safetensors := sorted(folder.glob("*.safetensors")):
        return safetensors
    others = sorted({tuple(find_shards(f)) for f in folder.iterdir() if f.suffix in (".pth", ".pt", ".gguf")})
    if len(others) > 1:
        raise TorchchatError(
            f"{folder} holds several checkpoints, such as {others[0][0].name} and {others[1][0].name}. "
            "Name one with --checkpoint-path."
        )
    return list(others[0]) if others else []


def _indexed_names(index: Path) -> list[str]:
    weight_map = read_json_object(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    suffix = Path(index.name.removesuffix(".index.json")).suffix
    if not names or not all(isinstance(n, str) and Path(n).name == n and n.endswith(suffix) for n in names):
        raise TorchchatError(f"{index} must map tensors to {suffix[1:]} files beside it. Download it again.")
    return sorted(set(names))
