"""What the compile cache keeps for all programs."""

import fcntl

import pytest
from torch._inductor.cpp_builder import CppOptions

from torchchat.exporter.aoti.prebuilt import _kept


@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: bytes(len(data))], ids=["emptied", "zeroed"])
def test_a_sound_object_is_kept_and_a_damaged_one_is_built_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHCHAT_CACHE", str(tmp_path))
    (tmp_path / "programs").mkdir()

    def build():
        return _kept("one.cpp", "int one() { return 1; }", CppOptions(compile_only=True), fcntl.LOCK_EX)[1]

    built = build()
    content, first = built.read_bytes(), built.stat()
    assert build().stat().st_mtime_ns == first.st_mtime_ns
    built.write_bytes(damage(content))
    assert build().read_bytes() == content
