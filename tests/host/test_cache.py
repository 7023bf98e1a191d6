import os
import signal
import stat

import pytest

from armlet.host import cache
from tests.support import finish, python, start_python

pytestmark = pytest.mark.usefixtures("cache_folder")


@pytest.mark.parametrize("size", [0, 5, 1 << 20])
def test_an_entry_reads_back_and_outlives_its_replacement(size):
    data = os.urandom(size)
    cache.write("../any\0key \udc80", data)
    view = cache.read("../any\0key \udc80")
    cache.write("../any\0key \udc80", b"other")
    cache.clear()
    assert view == data
    assert cache.read("../any\0key \udc80") is None


@pytest.mark.parametrize("size", [100, 1 << 20])
@pytest.mark.parametrize(
    "damage", [lambda x: x[:-1], lambda x: x[:10], lambda x: b"", lambda x: x + b"0", lambda x: x[:-1] + b"\1"]
)
def test_a_damaged_entry_is_a_miss(cache_folder, size, damage):
    cache.write("key", bytes(size))
    (entry,) = cache_folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read("key") is None


def test_entries_are_private_and_others_are_not_trusted(cache_folder, monkeypatch):
    cache.write("key", b"code")
    (entry,) = cache_folder.iterdir()
    assert (stat.S_IMODE(cache_folder.stat().st_mode), stat.S_IMODE(entry.stat().st_mode)) == (0o700, 0o600)
    entry.chmod(0o666)
    assert cache.read("key") is None
    entry.chmod(0o600)
    assert cache.read("key") == b"code"
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    assert cache.read("key") is None


def test_an_entry_cannot_stand_in_for_another(cache_folder):
    cache.write("first", b"1")
    (first,) = cache_folder.iterdir()
    cache.write("second", b"2")
    (second,) = set(cache_folder.iterdir()) - {first}
    first.replace(second)
    assert cache.read("second") is None


def test_the_least_recently_used_entries_go_first(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 350_000)
    for age, key in enumerate(["old but used", "old", "newer"]):
        before = set(cache_folder.glob("*"))
        cache.write(key, bytes(100_000))
        (entry,) = set(cache_folder.iterdir()) - before
        os.utime(entry, (age, age))
    cache.read("old but used")
    cache.write("new", bytes(100_000))
    assert [key for key in ["old but used", "old", "newer", "new"] if cache.read(key) is None] == ["old"]


def test_small_writes_seldom_scan_the_folder(monkeypatch):
    sweeps = []
    monkeypatch.setattr(cache, "_sweep", sweeps.append)
    for number in range(200):
        cache.write(str(number), b"small")
    assert len(sweeps) < 5


def test_clearing_spares_other_files(cache_folder):
    cache.write("key", bytes(1000))
    (cache_folder / "notes.txt").write_text("mine")
    assert cache.usage().entries == 1
    cache.clear()
    assert cache.usage() == (0, 0)
    assert [path.name for path in cache_folder.iterdir()] == ["notes.txt"]


def test_a_killed_writer_leaves_the_old_entry_and_is_cleaned_up_after(cache_folder, monkeypatch):
    cache.write("key", b"old")
    code = """
import os, signal
from armlet.host import cache
cache.write("key", (bytes(1 << 16) if n < 3 else os.kill(os.getpid(), signal.SIGKILL) for n in range(9)))
"""
    finish(start_python(code), -signal.SIGKILL)
    assert cache.read("key") == b"old"
    (partial,) = cache_folder.glob("*.partial")
    os.utime(partial, (0, 0))
    monkeypatch.setattr(cache, "MAX_BYTES", 100_000)
    cache.write("other", bytes(10_000))
    assert not partial.exists()


def test_a_full_disk_leaves_nothing_behind(cache_folder):
    code = """
import resource
from armlet.host import cache
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
cache.write("key", bytes(100_000))
print(cache.read("key"))
"""
    assert python(code) == "None"
    assert not list(cache_folder.iterdir())
