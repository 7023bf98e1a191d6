import os
import signal
import stat
from types import SimpleNamespace

import pytest

import armlet
from armlet.host import cache, log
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


def modes(folder):
    return [stat.S_IMODE(path.stat().st_mode) for path in (folder, *sorted(folder.iterdir(), key=os.path.getsize))]


def test_only_public_entries_in_a_named_folder_are_open_to_others(cache_folder, tmp_path, monkeypatch):
    code = "import os, armlet.host.cache as c; os.umask(0o22); c.write('a', b'1'); c.write('b', b'22', True)"
    python(code)
    assert modes(cache_folder) == [0o755, 0o600, 0o644]
    python(code, ARMLET_CACHE_DIR="", HOME=tmp_path, XDG_CACHE_HOME="")
    (usual,) = {entry.parent for entry in tmp_path.rglob("*.entry")} - {cache_folder}
    assert modes(usual) == [0o700, 0o600, 0o600]


@pytest.mark.parametrize(
    ("owner", "mode", "trusted"), [(7, 0o600, True), (0, 0o644, True), (8, 0o644, False), (7, 0o666, False)]
)
def test_entries_are_trusted_from_the_user_and_root_alone(monkeypatch, owner, mode, trusted):
    cache.write("key", b"code")
    real = os.fstat
    monkeypatch.setattr(os, "geteuid", lambda: 7)
    monkeypatch.setattr(os, "fstat", lambda x: os.stat_result((stat.S_IFREG | mode, 0, 0, 1, owner, *real(x)[5:])))
    assert cache.read("key") == (b"code" if trusted else None)


@pytest.mark.parametrize(("text", "nbytes"), [("", 2 << 30), ("0", 0), ("500M", 500 << 20), ("1.5 GiB", 3 << 29)])
def test_the_bound_can_be_set(monkeypatch, text, nbytes):
    monkeypatch.setenv("ARMLET_CACHE_SIZE", text)
    assert cache.bound() == nbytes
    assert cache.write("key", b"data") == bool(nbytes)


def test_a_bound_that_is_no_size_is_refused(monkeypatch):
    monkeypatch.setenv("ARMLET_CACHE_SIZE", "lots")
    with pytest.raises(armlet.OptionError, match="ARMLET_CACHE_SIZE"):
        cache.write("key", b"data")


def test_an_entry_past_the_bound_evicts_nothing(monkeypatch):
    monkeypatch.setenv("ARMLET_CACHE_SIZE", "100K")
    assert [cache.write("small", bytes(1000)), cache.write("large", [bytes(60_000)] * 2)] == [True, False]
    assert cache.usage().entries == 1


def test_the_last_of_a_disk_is_left_and_that_is_said_once(cache_folder, monkeypatch, caplog):
    def disk(folder):
        return SimpleNamespace(f_frsize=1, f_blocks=1_000_000, f_bavail=350_000 - cache.usage().nbytes)

    log.warn_once.cache_clear()
    monkeypatch.setattr(os, "fstatvfs", disk)
    for key in "abcd":
        assert cache.write(key, bytes(100_000))
        assert disk(0).f_bavail >= 100_000
    assert not any(cache.write("large", bytes(300_000)) for _ in range(2))
    assert cache.read("d") is not None
    assert ["nearly full" in record.message for record in caplog.records] == [True]


def test_without_a_home_nothing_is_written_and_that_is_said(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    for name in ("HOME", "XDG_CACHE_HOME", "ARMLET_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    log.warn_once.cache_clear()
    assert (cache.write("key", b"data"), cache.read("key"), cache.usage()) == (False, None, (0, 0))
    assert not list(tmp_path.iterdir())
    assert "without a home directory" in caplog.text


def test_an_entry_cannot_stand_in_for_another(cache_folder):
    cache.write("first", b"1")
    (first,) = cache_folder.iterdir()
    cache.write("second", b"2")
    (second,) = set(cache_folder.iterdir()) - {first}
    first.replace(second)
    assert cache.read("second") is None


def test_the_least_recently_used_entries_go_first(cache_folder, monkeypatch):
    monkeypatch.setenv("ARMLET_CACHE_SIZE", "350 kB")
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
    monkeypatch.setattr(cache, "_sweep", lambda *arguments: sweeps.append(arguments))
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
    monkeypatch.setenv("ARMLET_CACHE_SIZE", "100000")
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
