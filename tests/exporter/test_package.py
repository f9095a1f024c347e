"""What is particular to a .pt2. It also passes the back ends' contract and the artifact's promises."""

import io
import zipfile

import pytest
import torch

from torchchat.models.artifact.package import LIBRARY
from torchchat.models.errors import TorchchatError
from torchchat.runner.api import export, load
from torchchat.runner.backends.aoti import dso


@pytest.fixture(scope="module")
def package(exported, tiny_folder):
    return exported(tiny_folder, suffix=".pt2", device="cpu", dtype="fp32")


def test_it_is_a_sound_zip_around_the_so(package, tmp_path):
    with zipfile.ZipFile(package) as archive:
        assert archive.testzip() is None
        unpacked = archive.extract(LIBRARY, tmp_path)
    first, second = (load(path).generate("Once", seed=1) for path in (package, unpacked))
    assert first.token_ids == second.token_ids


def test_a_library_past_the_limits_of_a_plain_zip(tiny_folder, tiny_artifact, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 1000)
        export(tiny_folder, output_aoti_package_path=tmp_path / "large.pt2", device="cpu", dtype="fp32")
    with zipfile.ZipFile(tmp_path / "large.pt2") as archive:
        assert archive.getinfo(LIBRARY).extract_version == 45
        assert archive.testzip() is None
    first, second = (load(path).generate("Once", seed=1) for path in (tmp_path / "large.pt2", tiny_artifact))
    assert first.token_ids == second.token_ids


def repacked(whole):
    with zipfile.ZipFile(io.BytesIO(whole)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def a_checkpoint(_):
    torch.save({}, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "not a .pt2 file"),
        (lambda whole: whole[:20], "truncated"),
        (lambda whole: whole[: len(whole) // 2], "truncated"),
        (lambda whole: whole[:-1], "truncated"),
        (lambda whole: whole[:20000] + bytes([whole[20000] ^ 1]) + whole[20001:], "damaged"),
        (repacked, "repacked"),
        (a_checkpoint, "another program's archive"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused_before_it_is_loaded(
    package, tmp_path, monkeypatch, damage, cause
):
    (path := tmp_path / "model.pt2").write_bytes(damage(package.read_bytes()))
    monkeypatch.setattr(dso, "StockProgram", None)
    with pytest.raises(TorchchatError, match=cause):
        load(path)


def test_the_flag_of_another_route_is_refused_with_the_right_one(package, tiny_artifact):
    with pytest.raises(TorchchatError, match="Name it with --aoti-package-path"):
        load(dso_path=package)
    with pytest.raises(TorchchatError, match="--dso-path and --aoti-package-path each name"):
        load(dso_path=tiny_artifact, aoti_package_path=package)
