"""Whatever is wrong with the cache of compiled kernels, the worst outcome is a recompile."""

import importlib.metadata
import os
import shutil
from pathlib import Path

import child
import pytest

import polyops
from polyops.codegen import disk_cache

FIRST_CALL = """
    import sys
    from polyops.codegen import disk_cache
    assert ops.softmax(np.zeros((2, 64), np.float32))[1, 1] == 1 / 64
    print(disk_cache.compiled_count, "numba" in sys.modules)
"""


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Asks the cache for a kernel, and says whether that had to be compiled."""
    monkeypatch.setenv("POLYOPS_CACHE_DIR", str(tmp_path))

    def compiled(description="kernel"):
        disk_cache.fingerprint.cache_clear()
        calls = []
        code = disk_cache.cached(description, ("numba",), lambda: calls.append(1) or description.encode() * 9, bytes)
        assert code == description.encode() * 9
        return bool(calls)

    yield compiled
    disk_cache.fingerprint.cache_clear()


def test_a_second_process_needs_no_compiler(tmp_path):
    assert [child.run(FIRST_CALL, POLYOPS_CACHE_DIR=tmp_path) for _ in range(2)] == ["1 True", "0 False"]
    assert child.run(FIRST_CALL, POLYOPS_CACHE_DIR=tmp_path, NUMBA_CPU_NAME="generic") == "1 True"


@pytest.mark.parametrize("damage", [lambda entry: entry[:-1], lambda entry: b"", lambda entry: entry[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(fetch, tmp_path, damage):
    assert (fetch(), fetch()) == (True, False)
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert (fetch(), fetch()) == (True, False)


def test_another_gpu_or_compiler_version(fetch, monkeypatch):
    assert fetch("sm_90") and fetch("sm_80")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "999")
    assert fetch("sm_90")


@pytest.mark.parametrize("source", ["ops/_softmax.py", "core/shapes.py"])
def test_another_polyops_and_a_read_only_installation(source, tmp_path):
    package = Path(shutil.copytree(Path(polyops.__file__).parent, tmp_path / "site" / "polyops"))
    where = {"POLYOPS_CACHE_DIR": tmp_path / "cache", "PYTHONDONTWRITEBYTECODE": 1}
    assert child.run(FIRST_CALL, **where) == "1 True"
    with (package / source).open("a") as helper:
        helper.write("# upgraded\n")
    installed = set(package.rglob("*"))
    assert child.run(FIRST_CALL, **where, PYTHONPATH=package.parent, PYTHONSAFEPATH=1) == "1 True"
    assert set(package.rglob("*")) == installed  # so it need not be writable


def test_no_writable_folder(fetch, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delenv("POLYOPS_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    assert fetch() and fetch()


def test_it_is_private_and_trusts_no_folder_that_others_can_write(fetch, tmp_path, monkeypatch):
    fetch()
    folder = tmp_path / "kernels"
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
    folder.chmod(0o777)
    assert fetch()
    folder.chmod(0o700)
    monkeypatch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
    assert fetch()


@pytest.mark.slow
def test_eight_processes_fill_it_at_once(tmp_path):
    processes = [child.start(FIRST_CALL, POLYOPS_CACHE_DIR=tmp_path) for _ in range(8)]
    assert "1 True" in [child.finish(process) for process in processes]
    assert len(list((tmp_path / "kernels").iterdir())) == 1
    assert child.run(FIRST_CALL, POLYOPS_CACHE_DIR=tmp_path) == "0 False"


@pytest.mark.parametrize("setting", [{"NUMBA_OPT": 0}, {"NUMBA_DISABLE_JIT": 1}], ids=str)
def test_a_setting_for_debugging_numba_is_named_and_leaves_no_trace(setting, tmp_path):
    code = """
        try:
            print(ops.sum(np.ones(99)))
        except polyops.BackendError as error:
            print(error)
    """
    found = child.run(code, POLYOPS_CACHE_DIR=tmp_path, **setting)
    assert found == "99.0" or next(iter(setting)) in found
    assert child.run(code, POLYOPS_CACHE_DIR=tmp_path) == "99.0"


def test_an_entry_that_does_not_load_is_replaced(fetch):
    def load(code):
        if code != b"new":
            raise RuntimeError("symbols not found")
        return code

    fetch()
    assert disk_cache.cached("kernel", ("numba",), lambda: b"new", load) == b"new"
    assert disk_cache.cached("kernel", ("numba",), None, load) == b"new"


def test_a_failed_write_leaves_nothing(tmp_path):
    code = """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        print(ops.sum(np.ones(99)))
    """
    assert child.run(code, POLYOPS_CACHE_DIR=tmp_path, PYTHONDONTWRITEBYTECODE=1) == "99.0"
    assert not list((tmp_path / "kernels").iterdir())


def test_importing_from_a_zip(tmp_path):
    archive = shutil.make_archive(tmp_path / "site", "zip", Path(polyops.__file__).parent.parent, "polyops")
    code = "print('.zip' in polyops.__file__, ops.sum(np.ones(99)))"
    assert child.run(code, PYTHONPATH=archive, PYTHONSAFEPATH=1) == "True 99.0"
