"""Settings given beside an artifact cannot change it, so each must agree with its manifest."""

import json
import logging
import os
from dataclasses import replace
from pathlib import Path

import torch

from torchchat.models.artifact.container import Artifact
from torchchat.models.config import ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.formats.meta_params import read_params, table_config
from torchchat.models.sources.identity import architecture_difference, check_model_matches
from torchchat.models.sources.text_files import read_text_assets
from torchchat.models.text.vocabulary import same_vocabulary
from torchchat.quantize.recipe import Recipe, parse_recipe, resolve_settings

_log = logging.getLogger("torchchat")


def check_settings(
    artifact: Artifact, recipe: Recipe, dtype: str | None, device: str | None, max_seq_length: int | None
) -> str | None:
    """Returns the device to run on. The environment only gives defaults, so the artifact beats it."""
    held = artifact.manifest.model
    resolved, notices = resolve_settings(recipe, dtype, device, fast_dtype=held.dtype)
    if not (dtype or recipe.dtype):
        if os.getenv("TORCHCHAT_PRECISION") and resolved.dtype != held.dtype:
            notices.append(
                f"Using {held.dtype} from the artifact, not {resolved.dtype} from TORCHCHAT_PRECISION."
            )
        resolved = replace(resolved, dtype=held.dtype)
    if not (device or recipe.device or str(resolved.device).startswith(("fast", held.device_type))):
        notices.append(
            f"Using {held.device_type} from the artifact, not {resolved.device} from TORCHCHAT_DEVICE."
        )
        resolved = replace(resolved, device=held.device_type)
    for notice in notices:
        _log.warning(notice)
    if resolved.dtype != held.dtype:
        flag = "--dtype" if dtype else "--quantize"
        raise _refusal(artifact, flag, f"holds {held.dtype}, not {resolved.dtype}")
    if max_seq_length not in (None, held.context_length):
        cause = f"has a context of {held.context_length} tokens, not {max_seq_length}"
        raise _refusal(artifact, "--max-seq-length", cause)
    if recipe.schemes or recipe.rules:
        _check_schemes(artifact, resolved)
    return resolved.device


def check_origin(
    artifact: Artifact,
    model: str | None,
    random_weights: bool,
    *,
    checkpoint_path: Path | None,
    gguf_path: Path | None,
    params_path: Path | None,
    params_table: str | None,
    tokenizer_path: Path | None,
    adapter_path: Path | None,
) -> None:
    held = artifact.manifest.model
    if model is not None and model.endswith(".gguf"):
        _check_checkpoint(artifact, "the GGUF", Path(model).expanduser())
    elif model is not None:
        check_model_matches(model, held.name, held.config)
    if adapter_path:
        raise _refusal(artifact, "--adapter-path", "cannot take an adapter, as one is merged on export")
    if random_weights and not held.random_weights:
        raise _refusal(artifact, "--random-weights", "holds a checkpoint's weights, not random ones")
    if params_path:
        _check_architecture(artifact, "--params-path", read_params(params_path, held.config.vocab_size))
    if params_table:
        _check_architecture(artifact, "--params-table", table_config(params_table))
    if tokenizer_path:
        _check_tokenizer(artifact, tokenizer_path)
    for flag, path in ("--checkpoint-path", checkpoint_path), ("--gguf-path", gguf_path):
        if path:
            _check_checkpoint(artifact, flag, path)


def _check_architecture(artifact: Artifact, flag: str, config: ModelConfig) -> None:
    if difference := architecture_difference(artifact.manifest.model.config, config):
        raise _refusal(artifact, flag, f"holds another architecture ({difference})")


def _refusal(artifact: Artifact, flag: str, cause: str) -> TorchchatError:
    return TorchchatError(f"{artifact.path} {cause}. Leave {flag} out, or export again with it.")


def _check_schemes(artifact: Artifact, recipe: Recipe) -> None:
    """Compares plans, in which defaults are filled in, so two spellings of a recipe agree."""
    from torchchat.quantize.plan import make_plan

    held = artifact.manifest.model

    def meaning(recipe: Recipe) -> object:
        plan = make_plan(held.config, recipe, torch.device(held.device_type), held.context_length)
        schemes = {
            name: each and (each, each.method) for name, each in (plan.schemes | plan.overrides).items()
        }
        return schemes, recipe.budget, recipe.without_paths().calibration

    if meaning(parse_recipe(held.recipe)) != meaning(recipe):
        raise _refusal(artifact, "--quantize", f"was exported with another recipe, {json.dumps(held.recipe)}")


def _check_tokenizer(artifact: Artifact, path: Path) -> None:
    if not same_vocabulary(artifact.text, read_text_assets(path, artifact.text.vocab_size)):
        raise _refusal(artifact, "--tokenizer-path", f"holds another tokenizer than {path}")


def _check_checkpoint(artifact: Artifact, flag: str, path: Path) -> None:
    from torchchat.models.sources.checkpoint import open_checkpoint
    from torchchat.models.sources.formats.files import read_checkpoint

    held = artifact.manifest.model
    if not path.exists():
        raise TorchchatError(f"{flag} {path} does not exist. An artifact needs none: leave it out.")
    if held.random_weights:
        raise _refusal(artifact, flag, "holds random weights")
    checkpoint = read_checkpoint(path, is_gguf=flag == "--gguf-path")
    params = checkpoint.params_beside
    if config := checkpoint.embedded_config or (checkpoint.read_params(params) if params else None):
        _check_architecture(artifact, flag, config)
    open_checkpoint(checkpoint, replace(held.config, tied_head=True))  # refuses other names or shapes
    _log.warning(f"The weights come from {artifact.path}. Only their shapes are checked against {path}.")
