"""What travels inside every artifact beside the model: a zip of the manifest, the text files and programs."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

from torchchat.models.artifact.manifest import FORMAT_VERSION, Manifest
from torchchat.models.artifact.routes import Route
from torchchat.models.errors import TorchchatError
from torchchat.models.text.assets import TextAssets

LARGEST_PAYLOAD = 1 << 30  # it is read whole
_TEXT_FOLDER = "text/"
# zipfile raises RuntimeError for features that it lacks, and json for deep nesting.
PARSING_ERRORS = (zipfile.BadZipFile, EOFError, KeyError, OverflowError, RuntimeError, TypeError, ValueError)


def pack_payload(manifest: Manifest, text: TextAssets, programs: Mapping[str, bytes] | None = None) -> bytes:
    files = {"manifest.json": json.dumps(manifest.to_json(), indent=1).encode(), **(programs or {})}
    files |= {_TEXT_FOLDER + name: content for name, content in text.files().items()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def unpack_payload(path: Path, payload: bytes) -> tuple[Manifest, TextAssets, dict[str, bytes]]:
    try:
        with zipfile.ZipFile(io.BytesIO(payload)) as archive:
            stored = [entry for entry in archive.infolist() if entry.compress_type == zipfile.ZIP_STORED]
            files = {entry.filename: archive.read(entry) for entry in stored}
        fields = json.loads(files["manifest.json"])
        require_known_version(path, fields["format_version"])
        manifest = Manifest.from_json(fields)
        text_files = {
            name.removeprefix(_TEXT_FOLDER): content
            for name, content in files.items()
            if name.startswith(_TEXT_FOLDER)
        }
        return manifest, TextAssets.restore(manifest.text, text_files), files
    except PARSING_ERRORS as error:
        raise TorchchatError(
            f"{path} has a manifest that cannot be read ({error!r}). Export it again."
        ) from error


def require_known_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise TorchchatError(
            f"{path} has format version {version}, and this torchchat reads up to {FORMAT_VERSION}. "
            "Upgrade torchchat."
        )


def require_size(path: Path, size: int, written: int) -> None:
    if size != written:
        fault = "is truncated" if size < written else "has bytes added"
        raise damaged(path, f"{fault}: it has {size:,} bytes and was written with {written:,}")


def damaged(path: Path, cause: str) -> TorchchatError:
    return TorchchatError(f"{path} {cause}. Copy it again, or export the model again.")


def foreign(path: Path, route: Route, cause: str) -> TorchchatError:
    return TorchchatError(f"{path} {cause}. Give a file that `torchchat export {route.output_flag}` wrote.")
