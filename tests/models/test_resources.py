import pytest

from torchchat.models.machine import resources


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000", "memory.max": "3000", "memory.stat": "anon 1000\nfile 1900"},
        {
            "cpu/cpu.cfs_quota_us": "150000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "3000",
            "memory/memory.stat": "total_cache 1900\ntotal_rss 1000",
        },
    ],
    ids=["cgroup2", "cgroup1"],
)
def test_a_containers_limits_count(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    assert (resources.usable_cores(), resources.available_memory()) == (1, 2000)
