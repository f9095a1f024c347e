"""The Python API: `load` a model or an artifact and generate from it, or `export` one. See docs/python.md."""

import logging
import os
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchchat.models.artifact.manifest import Manifest
from torchchat.models.artifact.routes import ONNX, ROUTES, named_artifact, route_of_suffix
from torchchat.models.errors import TorchchatError
from torchchat.models.text.assets import TextAssets
from torchchat.quantize.recipe import Recipe, parse_recipe, resolve_settings
from torchchat.runner.agreement import check_origin, check_settings
from torchchat.runner.backends.base import Backend
from torchchat.runner.engine import Completion, Engine
from torchchat.runner.model import Model
from torchchat.runner.model_names import artifact_among, is_artifact, keyword_for
from torchchat.runner.speculation.settings import check_flags, check_vocabulary, make_speculator
from torchchat.runner.threads import set_threads

if TYPE_CHECKING:
    from torchchat.models.sources.source import ModelSource

__all__ = ["Completion", "Model", "TorchchatError", "export", "load"]

StrPath = str | os.PathLike[str]
RecipeSpec = str | Path | Mapping[str, Any]

_log = logging.getLogger("torchchat")


def load(
    model: StrPath | None = None,
    *,
    dso_path: StrPath | None = None,
    aoti_package_path: StrPath | None = None,
    onnx_path: StrPath | None = None,
    pte_path: StrPath | None = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: RecipeSpec | None = None,
    max_seq_length: int | None = None,
    compile: bool = False,
    compile_prefill: bool = False,
    sequential_prefill: bool = False,
    speculate: str | None = None,
    speculate_k: int | None = None,
    draft_checkpoint_path: StrPath | None = None,
    draft_quantize: RecipeSpec | None = None,
    threads: int | None = None,
    random_weights: bool = False,
    checkpoint_path: StrPath | None = None,
    gguf_path: StrPath | None = None,
    params_path: StrPath | None = None,
    params_table: str | None = None,
    tokenizer_path: StrPath | None = None,
    adapter_path: StrPath | None = None,
    model_directory: StrPath | None = None,
    hf_token: str | None = None,
    check_text: Callable[[TextAssets], None] = lambda _: None,
) -> Model:
    """Loads an artifact, an alias, a Hub id, a folder or a GGUF. The options are the command line's flags.

    Beside an artifact they are checked against its manifest, and nothing is downloaded.
    `check_text` can refuse the tokenizer and chat template before any weights load.
    """
    started = time.perf_counter()
    paths = {
        "dso_path": dso_path,
        "aoti_package_path": aoti_package_path,
        "onnx_path": onnx_path,
        "pte_path": pte_path,
    }
    recipe = parse_recipe(quantize)
    check_flags(speculate, speculate_k, draft_checkpoint_path is not None, draft_quantize is not None)
    set_threads(threads)
    files = _files(checkpoint_path, gguf_path, params_path, params_table, tokenizer_path, adapter_path)
    backend: Backend
    if artifact := artifact_among(paths | {"model": model}):
        if compile or compile_prefill:
            raise TorchchatError(
                "An artifact is compiled already. Leave --compile and --compile-prefill out."
            )
        beside = os.fspath(model) if model is not None and named_artifact(paths) else None
        check_origin(artifact, beside, random_weights, **files)
        check_text(artifact.text)
        module, _, name = artifact.route.backend.rpartition(".")
        make_backend = getattr(import_module(f"torchchat.runner.backends.{module}"), name)
        backend = make_backend(artifact, check_settings(artifact, recipe, dtype, device, max_seq_length))
        text, mode = artifact.text, artifact.mode
    else:
        from torchchat.models.machine.devices import find_device
        from torchchat.runner.backends.compiled import CompiledBackend
        from torchchat.runner.backends.eager import EagerBackend

        recipe = _resolve(recipe, dtype, device)
        find_device(recipe.device or "fast")  # a missing GPU is refused before a download
        source = _open_source(model, recipe, files, model_directory, hf_token, random_weights)
        check_text(text := source.text)
        if compile or compile_prefill:
            backend = CompiledBackend(source, recipe, max_seq_length, compile_prefill)
            mode = "compile-prefill" if compile_prefill else "compile"
        else:
            backend, mode = EagerBackend(source, recipe, max_seq_length), "eager"
    backend.sequential_prefill = sequential_prefill
    drafter = None
    if draft_checkpoint_path is not None:
        hub = {"model_directory": model_directory, "hf_token": hf_token}
        drafter = _load_drafter(draft_checkpoint_path, draft_quantize, backend, text, hub)
    speculator = make_speculator(backend, speculate, speculate_k, drafter, compile or compile_prefill)
    engine = Engine(backend, text, speculator)
    backend.synchronize()
    return Model(engine, mode, time.perf_counter() - started)


def export(
    model: StrPath | None,
    output_dso_path: StrPath | None = None,
    *,
    output_aoti_package_path: StrPath | None = None,
    output_onnx_path: StrPath | None = None,
    output_pte_path: StrPath | None = None,
    onnx_target: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: RecipeSpec | None = None,
    max_seq_length: int | None = None,
    dynamic_shapes: bool = False,
    max_batch_size: int | None = None,
    threads: int | None = None,
    random_weights: bool = False,
    checkpoint_path: StrPath | None = None,
    gguf_path: StrPath | None = None,
    params_path: StrPath | None = None,
    params_table: str | None = None,
    tokenizer_path: StrPath | None = None,
    adapter_path: StrPath | None = None,
    model_directory: StrPath | None = None,
    hf_token: str | None = None,
) -> Manifest:
    """Compiles a model into one self-contained file. The options are the command line's flags."""
    from torchchat.exporter.order import Order

    paths = {
        "output_dso_path": output_dso_path,
        "output_aoti_package_path": output_aoti_package_path,
        "output_onnx_path": output_onnx_path,
        "output_pte_path": output_pte_path,
    }
    if not (named := named_artifact(paths, output=True)):
        flags = ", ".join(route.output_flag for route in ROUTES)
        raise TorchchatError(f"An export needs a file to write. Name it with one of {flags}.")
    route, path = named
    if (meant := route_of_suffix(path)) and meant != route:
        raise TorchchatError(
            f"{route.output_flag} writes a {route.suffix} file, and {path} is named like another. "
            f"Use {meant.output_flag}, or end the name in {route.suffix}."
        )
    if onnx_target is not None and route != ONNX:
        raise TorchchatError(f"--onnx-target belongs with {ONNX.output_flag}. Leave it out.")
    if model is not None and is_artifact(model):
        raise TorchchatError(
            f"{model} is not a model to export. Name an alias, a Hub id or a model's folder."
        )
    recipe = _resolve(parse_recipe(quantize), dtype, device, fast_dtype="fast")
    exporter = import_module(f"torchchat.exporter.{route.exporter}")
    order = exporter.settle(Order(path, recipe, dynamic_shapes, max_seq_length, max_batch_size, onnx_target))
    set_threads(threads)
    files = _files(checkpoint_path, gguf_path, params_path, params_table, tokenizer_path, adapter_path)
    source = _open_source(model, order.recipe, files, model_directory, hf_token, random_weights)
    manifest: Manifest = exporter.export(source, order)
    return manifest


def _load_drafter(
    name: StrPath, quantize: RecipeSpec | None, backend: Backend, text: TextAssets, hub: Mapping[str, Any]
) -> Backend:
    """On the model's device. An artifact keeps its own dtype, and a checkpoint takes the model's."""
    options = {keyword_for(name): name, "device": str(backend.device), "quantize": quantize, **hub}
    if not is_artifact(name):
        options["dtype"] = backend.description.dtype
    random_weights = backend.description.random_weights and "model" in options and not is_artifact(name)
    try:
        drafter = load(**options, random_weights=random_weights, speculate="off")
    except TorchchatError as error:
        raise TorchchatError(f"Draft model: {error}".replace("--quantize", "--draft-quantize")) from error
    check_vocabulary(text, drafter.engine.text, os.fspath(name))
    return drafter.engine.backend


def _path(path: StrPath | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _resolve(recipe: Recipe, dtype: str | None, device: str | None, fast_dtype: str = "bfloat16") -> Recipe:
    recipe, notices = resolve_settings(recipe, dtype, device, fast_dtype)
    for notice in notices:
        _log.warning(notice)
    return recipe


def _files(
    checkpoint_path: StrPath | None,
    gguf_path: StrPath | None,
    params_path: StrPath | None,
    params_table: str | None,
    tokenizer_path: StrPath | None,
    adapter_path: StrPath | None,
) -> dict[str, Any]:
    """The keywords that name a model's files, for opening them or for checking them against an artifact."""
    return {
        "checkpoint_path": _path(checkpoint_path),
        "gguf_path": _path(gguf_path),
        "params_path": _path(params_path),
        "params_table": params_table,
        "tokenizer_path": _path(tokenizer_path),
        "adapter_path": _path(adapter_path),
    }


def _open_source(
    model: StrPath | None,
    recipe: Recipe,
    files: Mapping[str, Any],
    model_directory: StrPath | None,
    hf_token: str | None,
    random_weights: bool,
) -> "ModelSource":
    from torchchat.models.sources.source import open_model
    from torchchat.runner.calibration import with_calibration

    source = open_model(
        None if model is None else os.fspath(model),
        model_directory=_path(model_directory),
        hf_token=hf_token,
        random_weights=random_weights,
        **files,
    )
    return with_calibration(source, recipe)
