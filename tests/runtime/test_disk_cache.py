"""The cache that is left on a user's disk."""

import errno
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import active_count, current_thread

import pytest
import torch
from support import compiled, plan_of

from vdc_compiler.runtime import disk_cache, nvrtc
from vdc_compiler.runtime.ahead import Kernels, dry_run


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("VDC_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_damaged_or_foreign_entry_is_a_miss(root, monkeypatch):
    disk_cache.write("key", b"kernel")
    assert (disk_cache.read("key"), disk_cache.read("other")) == (b"kernel", None)
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "_VERSION", b"another")
        assert disk_cache.read("key") is None
    (entry,) = root.glob("*/*")
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-1] + b"L", whole + b"\0", pickle.dumps(b"kernel")):
        entry.write_bytes(damaged)
        assert disk_cache.read("key") is None
    disk_cache.write("key", b"kernel")
    assert disk_cache.read("key") == b"kernel"


def test_concurrent_writers_leave_one_whole_entry(root):
    contents = [bytes([number]) * 300_000 for number in range(4)]

    def churn(content):
        return [disk_cache.write("key", content) or disk_cache.read("key") for _ in range(30)]

    with ThreadPoolExecutor(4) as pool:
        assert {read for reads in pool.map(churn, contents) for read in reads} <= set(contents)
    assert len(list(root.glob("*/*"))) == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_warns_once_and_still_serves(root, monkeypatch, caplog, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    disk_cache.write("old", b"kernel")
    monkeypatch.setattr(os, "replace", refuse), monkeypatch.setattr(os, "utime", refuse)
    disk_cache.write("new", b"kernel"), disk_cache.write("newer", b"kernel")
    assert (disk_cache.read("old"), disk_cache.read("new")) == (b"kernel", None)
    assert caplog.text.count("VDC_CACHE_DIR") == 1 and len(list(root.glob("*/*"))) == 1


def test_a_file_in_place_of_the_folder_only_warns(root, monkeypatch, caplog):
    (root / "file").touch()
    monkeypatch.setenv("VDC_CACHE_DIR", str(root / "file"))
    disk_cache.write("key", b"kernel")
    assert "VDC_CACHE_DIR" in caplog.text and disk_cache.read("key") is None


def test_the_least_recently_used_make_room(root, monkeypatch):
    monkeypatch.setattr(disk_cache, "_LIMIT_BYTES", 3500)
    for age, key in enumerate("abc"):
        disk_cache.write(key, bytes(1000))
        os.utime(disk_cache._path(key), (age, age))
    (notes := disk_cache._path("a").with_name("notes.txt")).write_bytes(bytes(9000))
    disk_cache.read("a"), disk_cache.write("d", bytes(1000))
    assert [key for key in "abcd" if disk_cache.read(key)] == ["a", "c", "d"] and notes.exists()


def test_it_is_private(root, caplog):
    disk_cache.write("key", b"kernel")
    assert not any(path.stat().st_mode & 0o077 for path in root.rglob("*"))
    (folder,) = root.iterdir()
    folder.chmod(0o777)
    assert disk_cache.read("key") is None
    disk_cache.write("key", b"kernel")
    assert "only its user" in caplog.text


def test_nothing_is_unpickled(monkeypatch):
    plan = plan_of(torch.nn.Linear(16, 8), torch.ones(1, 16))
    cubin = plan.image.cubin
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    assert replace(plan).image.cubin == cubin


def test_a_calls_kernels_compile_once_each_and_off_its_thread(monkeypatch):
    threads, compile_one = [], nvrtc._compile
    monkeypatch.setattr(nvrtc, "_compile", lambda *args: threads.append(current_thread()) or compile_one(*args))
    first, second = (plan_of(op, torch.ones(4321)) for op in (torch.sin, torch.cos))
    with Kernels() as kernels:
        list(map(kernels.start, [first, replace(first), second]))
    assert first.image.cubin != second.image.cubin
    assert len(threads) == 2 and current_thread() not in threads
    with Kernels() as kernels:
        kernels.start(again := replace(first))
    assert "_planned" not in vars(again)


def test_a_dry_run_compiles_and_changes_nothing(device, plans):
    function, x, threads = compiled(lambda x: x.add_(1) * 3, device), torch.ones(77, device=device), active_count()
    with dry_run():
        assert not function(x).any()
    assert (x == 1).all() and len(plans) == 1 and active_count() == threads
    assert (function(x) == 6).all() and len(plans) == 1


def test_a_models_names_reach_no_source_and_no_path(root):
    odd, scope = 'ODD"*/ ../\\', {}
    exec(compile("def function(layers, x): return layers[0](x).relu()", f"{odd}.py", "exec"), scope)
    layers = torch.nn.Sequential()
    layers.add_module(odd.replace(".", ""), torch.nn.Linear(16, 8))
    compiled(scope["function"], dump=root / "dump")(layers, torch.ones(1, 16))
    assert plan_of(scope["function"], layers, torch.ones(1, 16)).image.origins
    (source,) = root.rglob("*.cu")
    assert "ODD" not in source.read_text() and not any("ODD" in str(path) for path in root.rglob("*"))
