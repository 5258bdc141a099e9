"""A cache that is damaged, unwritable or shared costs time, never a wrong result."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from autodiff.backends import disk_cache
from autodiff.backends.cpu import target
from tests.kernels.graphs import assert_like_interpreter, build


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTODIFF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run_a_kernel():
    x = torch.randn(37)
    assert_like_interpreter(build(lambda x: (x * 3).tanh() - x, x), x)


def test_a_second_compilation_reads_the_cache(monkeypatch):
    run_a_kernel()
    monkeypatch.setattr(target, "_optimized", lambda *_: pytest.fail("it compiled again"))
    run_a_kernel()


def test_each_processor_has_its_own_entry(folder):
    text = "define void @nothing() { ret void }"
    assert target.object_code(text, target.AVX2) != target.object_code(text, target.APPLE_M1)
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:200] + b"\xcc" * 8 + data[208:]],
    ids=["emptied", "cut short", "overwritten"],
)
def test_a_damaged_entry_is_made_again(folder, damage):
    run_a_kernel()
    sound = {path: path.read_bytes() for path in folder.iterdir()}
    for path, data in sound.items():
        path.write_bytes(damage(data))
    run_a_kernel()
    assert sound and all(path.read_bytes() == data for path, data in sound.items())


def test_an_entry_under_another_name_is_not_trusted(folder):
    disk_cache.fetch("first", lambda: b"one")
    disk_cache.fetch("second", lambda: b"two")
    first, second = folder.iterdir()
    data = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(data)
    assert disk_cache.fetch("first", lambda: b"one") == b"one"


def test_a_folder_that_cannot_be_made_is_done_without(folder):
    folder.write_text("a file in the way")
    run_a_kernel()
    assert folder.read_text(encoding="utf-8") == "a file in the way"


def test_writers_never_show_each_other_half_an_entry(folder):
    content = bytes(range(256)) * 4096
    with ThreadPoolExecutor(8) as pool:
        fetched = pool.map(lambda at: disk_cache.fetch(str(at // 8), lambda: content), range(64))
        assert all(data == content for data in fetched)
    assert len(list(folder.iterdir())) == 8


def test_the_cache_evicts_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setenv("AUTODIFF_CACHE_MB", "1")
    disk_cache.fetch("favourite", lambda: b"kept")
    (folder / "notes.txt").write_text("not the cache's")
    for at in range(60):
        for path in folder.iterdir():  # The file system's clock may be coarse.
            os.utime(path, (path.stat().st_mtime - 1,) * 2)
        assert disk_cache.fetch("favourite", lambda: b"built again") == b"kept"
        disk_cache.fetch(str(at), lambda: bytes(50_000))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 1 << 20
    assert (folder / "notes.txt").exists()


def test_a_tilde_in_the_path_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    monkeypatch.setenv("AUTODIFF_CACHE", "~/kernels")
    disk_cache.fetch("first", lambda: b"one")
    assert len(list((tmp_path / "kernels").iterdir())) == 1
