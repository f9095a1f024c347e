"""Where a model's name, config and tokenizer come from, among the options and the files."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from torchchat.models.config import ModelConfig
from torchchat.models.errors import TorchchatError
from torchchat.models.sources.formats.files import Checkpoint
from torchchat.models.sources.formats.gguf.text import embedded_text, named_stop_ids
from torchchat.models.sources.formats.meta_params import read_params, table_config, table_entry
from torchchat.models.sources.identity import NamedModel, architecture_difference, folder_name
from torchchat.models.sources.text_files import find_tokenizer, read_text_assets
from torchchat.models.sources.weights import weight_shapes
from torchchat.models.text.assets import TextAssets

_log = logging.getLogger("torchchat")


@dataclass(frozen=True)
class Parts:
    named: NamedModel | None
    params_path: Path | None
    params_table: str | None
    tokenizer_path: Path | None
    model_directory: Path | None
    hf_token: str | None

    def name(self, checkpoint: Checkpoint | None) -> str:
        if checkpoint:
            return checkpoint.path.stem if checkpoint.embedded_config else folder_name(checkpoint.folder)
        if self.named:
            return self.named.name
        return folder_name(self.params_path.parent) if self.params_path else str(self.params_table)

    def config(
        self, checkpoint: Checkpoint | None, may_download: bool = True, own: bool = True
    ) -> ModelConfig:
        """`own`: whether the checkpoint is the user's, and not the named model's."""
        known = self.named.known if self.named else None
        config = self._described_config(checkpoint)
        if config and checkpoint and own and self.named and known:
            _check_alias(self.named.name, known.config, config, only_sizes=checkpoint.layout != "hub")
        if config:
            return config
        if known:
            return known.config
        if self.named:
            folder = self.named_folder(weights=False) if may_download else self._offline_folder(self.named)
            if (folder / "config.json").is_file():
                return read_params(folder / "config.json")
        if checkpoint and checkpoint.layout == "meta" and (entry := table_entry(checkpoint.folder.resolve())):
            _log.warning(f"Using the sizes of {entry}, after the name of the checkpoint's folder.")
            return table_config(entry)
        place = f"beside {checkpoint.path}" if checkpoint else f"in {self.name(None)}"
        raise TorchchatError(
            f"There is no config.json or params.json {place}. "
            "Name one with --params-path, or give --params-table."
        )

    def _described_config(self, checkpoint: Checkpoint | None) -> ModelConfig | None:
        if checkpoint and checkpoint.layout == "gguf":
            refuse_both("a GGUF, which holds its sizes,", True, "--params-path", self.params_path)
            refuse_both("a GGUF, which holds its sizes,", True, "--params-table", self.params_table)
        if self.params_table:
            return table_config(self.params_table)
        if checkpoint is None:
            return read_params(self.params_path) if self.params_path else None
        if checkpoint.embedded_config and not self.params_path:
            return checkpoint.embedded_config
        path = self.params_path or checkpoint.params_beside
        return checkpoint.read_params(path) if path else None

    def text(self, checkpoint: Checkpoint, vocab_size: int) -> TextAssets:
        if (metadata := checkpoint.gguf_metadata) is not None:
            if self.tokenizer_path is None:
                return embedded_text(checkpoint.path, metadata, vocab_size)
            text = read_text_assets(self.tokenizer_path, vocab_size)
            return replace(
                text, stop_ids=tuple(sorted({*text.stop_ids, *named_stop_ids(metadata, vocab_size)}))
            )
        path = self.tokenizer_path or find_tokenizer(checkpoint.folder)
        path = path or (self.named_folder(weights=False) if self.named else checkpoint.folder)
        folder = path if path.is_dir() else path.parent
        params = self.params_path or checkpoint.params_beside or folder / "config.json"
        stop_files = [params, checkpoint.folder / "generation_config.json", folder / "generation_config.json"]
        return read_text_assets(path, vocab_size, stop_files)

    def named_folder(self, weights: bool) -> Path:
        assert self.named is not None
        if self.named.folder:
            return self.named.folder
        from torchchat.models.sources.hub import fetch_model  # Folders and random weights skip this import.

        needs = {"weights": weights, "tokenizer": self.tokenizer_path is None}
        return fetch_model(self.named.name, self.model_directory, self.hf_token, **needs)

    def _offline_folder(self, named: NamedModel) -> Path:
        if named.folder:
            return named.folder
        from torchchat.models.sources.hub import cached_folders

        for folder in cached_folders(named.name, self.model_directory):
            return folder
        raise TorchchatError(
            f"--random-weights downloads nothing, and {named.name} is not built in or cached. "
            "Use an alias, or name its config.json with --params-path."
        )


def _check_alias(name: str, expected: ModelConfig, config: ModelConfig, only_sizes: bool) -> None:
    """Formats other than the Hub's describe the same model a little differently, as Mistral's as a Llama."""
    if only_sizes and weight_shapes(replace(config, tied_head=True)) == weight_shapes(
        replace(expected, tied_head=True)
    ):
        return
    if difference := architecture_difference(config, expected):
        raise TorchchatError(f"The checkpoint is not a {name} ({difference}). Leave the model's name out.")


def refuse_both(first: str, first_value: object, second: str, second_value: object) -> None:
    if first_value and second_value:
        raise TorchchatError(f"Give {first} or {second}, not both.")
