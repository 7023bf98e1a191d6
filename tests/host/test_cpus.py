import pytest

from armlet import Options
from armlet.host import cpus


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a.slice/b.service", {"a.slice/cpu.max": "250000 100000", "a.slice/b.service/cpu.max": "max 100000"}, 3),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/f0", {"cpu/cpu.cfs_quota_us": "4000", "cpu/cpu.cfs_period_us": "1000"}, 4),
        ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        (None, {}, 8),
    ],
)
def test_the_default_thread_count_keeps_within_a_quota(monkeypatch, tmp_path, groups, files, expected):
    for name, text in (files | {"own": groups} if groups else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cpus, "_OWN_GROUPS", str(tmp_path / "own"))
    monkeypatch.setattr(cpus, "_GROUPS_ROOT", str(tmp_path))
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(8), raising=False)
    assert [Options(threads=threads).thread_count for threads in (None, 6, 20)] == [expected, 6, 8]
