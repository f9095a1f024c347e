"""A PEFT LoRA adapter, merged into each matrix as its rows are read."""

import math
import re
import reprlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from torchchat.models.errors import TorchchatError
from torchchat.models.json_files import read_json_object
from torchchat.models.sources.families import is_ignorable
from torchchat.models.sources.formats.pickles import Pickles
from torchchat.models.sources.formats.safetensors_files import read_safetensors
from torchchat.models.sources.formats.stored import ALL_ROWS, FLOAT_KINDS, Rows, Stored

_CONFIG_FILE = "adapter_config.json"
_HONOURED = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"}
# These describe the training, or which tensors there are, and the tensors themselves say that.
_INFORMATIVE = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "lora_dropout", "init_lora_weights", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("bias", "ensure_weight_tying", "megatron_core", "qalora_group_size"),
}
# Other starting points, such as PiSSA's, also change the base model's weights.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
_PART = re.compile(r"(.+?)(?:\.base_layer)?\.(lora_.+|weight|bias)")


class Adapter:
    def __init__(self, path: Path) -> None:
        """`path` is the folder that PEFT saved, or a file in it."""
        self.folder = path if path.is_dir() else path.parent
        self._config = self.folder / _CONFIG_FILE
        if not self._config.is_file():
            raise TorchchatError(f"{self.folder} has no {_CONFIG_FILE}. Name the folder that PEFT saved.")
        self._settings = read_json_object(self._config)
        self._check_settings()
        self._modules: dict[str, dict[str, Stored]] = defaultdict(dict)
        for name, tensor in self._read_tensors(path).items():
            match = _PART.fullmatch(name.removeprefix("base_model.model."))
            if not match or tensor.kind not in FLOAT_KINDS.values():
                raise self._misfit(name)
            if not is_ignorable(match[1]):
                self._modules[match[1]][match[2]] = tensor
        if not self._modules:
            raise TorchchatError(f"The adapter in {self.folder} holds no tensors. Save it again.")

    def changes(self, name: str) -> bool:
        return _place(name.removesuffix(".weight")) in map(_place, self._modules)

    def merge(self, base: dict[str, Stored]) -> dict[str, Stored]:
        merged = dict(base)
        places = {_place(name): name for name in base}
        for module, stored_parts in self._modules.items():
            parts = dict(stored_parts)
            weight, bias = (places.get(f"{_place(module)}.{leaf}", "") for leaf in ("weight", "bias"))
            for leaf, name in ("weight", weight), ("bias", bias):
                if whole := parts.pop(leaf, None):  # modules_to_save, and trained biases
                    self._check_shape(f"{module}.{leaf}", whole, merged.get(name))
                    merged[name] = whole
            if offset := parts.pop("lora_B.bias", None):
                self._check_shape(f"{module}.lora_B.bias", offset, merged.get(bias))
                merged[bias] = _with_offset(merged[bias], offset, self._scale(module))
            if parts and weight not in merged:
                raise self._misfit(f"{module}.{min(parts)}")
            if parts:
                merged[weight] = self._with_update(module, merged[weight], parts)
        return merged

    def _with_update(self, module: str, base: Stored, parts: dict[str, Stored]) -> Stored:
        embedding = module.endswith("embed_tokens")
        if embedding and self._settings.get("use_dora"):
            raise self._unsupported("use_dora on the embedding")
        rank, scale = self._setting(module, "r", "rank_pattern"), self._scale(module)
        rows, columns = base.shape[0], base.shape[-1]
        expected: dict[str, tuple[float, ...]]
        if embedding:
            expected = {"lora_embedding_B": (columns, rank), "lora_embedding_A": (rank, rows)}
        else:
            expected = {"lora_B.weight": (rows, rank), "lora_A.weight": (rank, columns)}
        if self._settings.get("use_dora"):
            expected["lora_magnitude_vector"] = (rows,)
        shapes = {name: part.shape for name, part in parts.items()}
        if shapes != expected or len(base.shape) != 2:
            raise self._misfit(module, f" (it has {shapes}, where {expected} is called for)")
        up, down, *magnitude = (parts[name] for name in expected)

        def read(wanted: Rows) -> Tensor:
            left, right = up.read(ALL_ROWS).float(), down.read(ALL_ROWS).float()
            if embedding:
                left, right = right.T, left.T
            values = base.read(wanted).float().addmm(left[wanted], right, alpha=scale)
            for lengths in magnitude:  # DoRA learns the length of each row apart from its direction.
                values *= (lengths.read(wanted).float() / values.norm(dim=1))[:, None]
            return values

        kind = f"{base.kind} plus the adapter" if base.quantized else base.kind
        return replace(base, kind=kind, read=read, int4=None)

    def _scale(self, module: str) -> float:
        rank = self._setting(module, "r", "rank_pattern")
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self._settings.get("use_rslora") else rank)

    def _setting(self, module: str, key: str, pattern_key: str) -> float:
        """The first pattern that matches the end of the module's name overrules the general value."""
        try:
            patterns = (self._settings.get(pattern_key) or {}).items()
            matching = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
            value: float = next(matching, self._settings.get(key, 8))
        except (AttributeError, re.error) as error:
            raise TorchchatError(f"{self._config}: {pattern_key} must map patterns to numbers.") from error
        if type(value) not in (int, float) or not 0 < value < 2**31:
            raise TorchchatError(
                f"{self._config}: {key} must be a positive number, not {reprlib.repr(value)}."
            )
        return value

    def _check_settings(self) -> None:
        settings: dict[str, Any] = self._settings
        refused = [key for key, value in settings.items() if value and key not in _HONOURED | _INFORMATIVE]
        refused += [key for key in ("use_rslora", "use_dora") if settings.get(key) not in (None, True, False)]
        if settings.get("init_lora_weights") not in _PLAIN_STARTS:
            refused.insert(0, "init_lora_weights")
        if settings.get("peft_type") != "LORA":
            refused.insert(0, "peft_type")
        if refused:
            raise self._unsupported(f"{refused[0]} = {reprlib.repr(settings.get(refused[0]))}")

    def _read_tensors(self, path: Path) -> dict[str, Stored]:
        usual = [self.folder / f"adapter_model.{suffix}" for suffix in ("safetensors", "bin")]
        for file in usual if path in (self.folder, self._config) else [path]:
            if file.is_file():
                return (
                    read_safetensors(file) if file.suffix == ".safetensors" else Pickles([file]).headers()[0]
                )
        raise TorchchatError(f"{self.folder} has no {usual[0].name}. Name the folder that PEFT saved.")

    def _check_shape(self, name: str, tensor: Stored, base: Stored | None) -> None:
        if base is None:
            raise self._misfit(name)
        if tensor.shape != base.shape:
            raise self._misfit(name, f" (it is {list(tensor.shape)}, and the model's {list(base.shape)})")

    def _unsupported(self, setting: str) -> TorchchatError:
        return TorchchatError(
            f"{self._config}: {setting} is not supported. Merge the adapter with PEFT's merge_and_unload, "
            "save the model, and name its folder."
        )

    def _misfit(self, name: str, detail: str = "") -> TorchchatError:
        return TorchchatError(
            f"The adapter's {name} fits nowhere in the model{detail}. Name the model that it was trained on."
        )


def _place(name: str) -> str:
    """A name without the wrappers, which differ between a multimodal model in memory and in its files."""
    return re.sub(r"^(model\.|language_model\.)+", "", name)


def _with_offset(bias: Stored, offset: Stored, scale: float) -> Stored:
    return replace(bias, read=lambda rows: bias.read(rows).float() + scale * offset.read(rows).float())
