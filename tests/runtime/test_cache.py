"""The compile cache."""

import functools
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tvm
from onnx.helper import make_node
from tvm import relax

import relaxkit
from relaxkit.base import extensions
from relaxkit.compiler import driver
from relaxkit.runtime import native
from relaxkit.storage import cache
from tests.runtime.models import WEIGHT, assert_right, encoder, in_new_process, make, write


@pytest.fixture
def builds(cache_folder, monkeypatch):
    """Grows by one with every real compilation."""
    calls, real = [], driver.build
    monkeypatch.setattr(driver, "build", lambda *arguments: calls.append(1) or real(*arguments))
    monkeypatch.setattr(extensions, "_outside", [])
    return calls


def adder(value, size=2048):
    specs = ("float32", [size])
    return make(
        [make_node("Add", ["x", "w"], ["y"])], {"x": specs}, {"y": specs}, {"w": np.full(size, value, "f")}
    )


def entries(folder):
    """Those of whole models, finished or not."""
    return [path for path in folder.iterdir() if path.suffix in (".entry", ".partial")]


def added(model):
    return model.run({"x": np.zeros(model.inputs[0].shape, "float32")})[0].mean()


def test_a_second_process_needs_neither_the_compiler_nor_the_source(builds, tmp_path):
    assert_right(relaxkit.compile(path := write(encoder(), tmp_path / "encoder.onnx")))
    script = """
    import os, sys, relaxkit
    model = relaxkit.compile(sys.argv[1], threads=1)
    model.run({"token.ids": [1], "x": [[0.0] * 256]})
    os.remove(sys.argv[1])
    model.save(sys.argv[2])
    assert not {"tvm", "onnx", "torch"} & sys.modules.keys()
    """
    in_new_process(script, path, tmp_path / "encoder.rkx")
    assert_right(relaxkit.load(tmp_path / "encoder.rkx"))
    assert len(builds) == 1


@pytest.mark.parametrize("form", ["path", "proto", "relax"])
def test_the_key_follows_the_content(builds, tmp_path, form):
    def source(value):
        if form == "path":
            return write(adder(value), tmp_path / "same.onnx")
        return adder(value) if form == "proto" else relaxkit.from_onnx(adder(value))

    assert [added(relaxkit.compile(source(value))) for value in (1, 2, 1, 2)] == [1, 2, 1, 2]
    assert len(builds) == 2


def test_the_key_follows_external_data(builds, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(adder(1), path, save_as_external_data=True, location="weights")
    assert [added(relaxkit.compile(path)) for _ in range(2)] == [1, 1] and len(builds) == 1
    np.full(2048, 5, "float32").tofile(tmp_path / "weights")
    assert added(relaxkit.compile(path)) == 5
    (tmp_path / "weights").unlink()
    with pytest.raises(relaxkit.RelaxkitError, match="weights"):
        relaxkit.compile(path)


def test_the_key_follows_options_target_and_versions(builds, monkeypatch):
    for _ in range(2):
        relaxkit.compile(adder(1))
        relaxkit.compile(adder(1), disable=["FuseFMA"])
        relaxkit.compile(adder(1), tvm.target.Target("llvm"))
    assert len(builds) == 3
    for name in ("tvm", "relaxkit_code"):
        monkeypatch.setitem(cache.VERSIONS, name, "other")
        relaxkit.compile(adder(1))
    assert len(builds) == 5


def test_outside_code_never_meets_the_cache(builds, cache_folder):
    relaxkit.compile(adder(1))
    relaxkit.compile(adder(1), extra_passes=[relax.transform.Normalize()])
    with tvm.transform.PassContext(disabled_pass=["FuseOps"]):
        relaxkit.compile(adder(1))
    extensions.note(adder)
    relaxkit.compile(adder(1))
    relaxkit.compile(adder(2))
    assert len(builds) == 5 and len(entries(cache_folder)) == 1


def test_it_can_be_switched_off(builds, cache_folder, monkeypatch):
    relaxkit.compile(adder(1), cache=False)
    monkeypatch.setenv("RELAXKIT_CACHE_MB", "0")
    relaxkit.compile(adder(1))
    assert not cache_folder.exists()
    monkeypatch.setenv("RELAXKIT_CACHE_MB", "lots")
    with pytest.raises(relaxkit.RelaxkitError, match="RELAXKIT_CACHE_MB"):
        relaxkit.compile(adder(1))


def test_the_entry_used_longest_ago_goes_first(builds, cache_folder, monkeypatch):
    monkeypatch.setenv("RELAXKIT_CACHE_MB", "5")
    cache_folder.mkdir()
    (cache_folder / "notes.txt").write_text("not ours")
    models = [relaxkit.compile(adder(value, 2**19)) for value in (1, 2, 1, 3, 1)]
    assert len(builds) == 3 and len(entries(cache_folder)) == 2 and (cache_folder / "notes.txt").exists()
    assert sum(path.stat().st_size for path in cache_folder.rglob("*.entry")) <= 5 * 2**20
    models[1].save(cache_folder / "evicted.rkx")
    assert added(relaxkit.load(cache_folder / "evicted.rkx")) == 2


@pytest.mark.parametrize(
    "damage", [lambda data: data[:100], lambda data: data[:5000] + b"\xff" + data[5001:]]
)
def test_a_damaged_entry_is_replaced(builds, cache_folder, damage):
    relaxkit.compile(adder(1))
    (entry,) = entries(cache_folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [added(relaxkit.compile(adder(1))) for _ in range(2)] == [1, 1] and len(builds) == 2


def test_a_damaged_graph_is_read_again_from_its_file(builds, cache_folder, tmp_path):
    relaxkit.compile(path := write(adder(1), tmp_path / "model.onnx"))
    (entry,) = (cache_folder / cache.SOURCES).iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"relaxkit.tensor", b"relaxkit.broken"))
    relaxkit.compile(path).save(tmp_path / "model.rkx")
    assert b"relaxkit.broken" not in entry.read_bytes() + (tmp_path / "model.rkx").read_bytes()


def test_its_files_are_private_whatever_the_umask_or_their_age(builds, cache_folder, monkeypatch, request):
    def open_to_others():
        return {path.name for path in cache_folder.rglob("*") if path.lstat().st_mode & 0o077}

    request.addfinalizer(functools.partial(os.umask, os.umask(0)))
    cache_folder.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_make_private", lambda _: None)  # They are private from their first byte.
        relaxkit.compile(adder(1))
    (entry,), kernels = entries(cache_folder), list((cache_folder / cache.KERNELS).iterdir())
    assert kernels and not open_to_others()

    entry.chmod(0o644)
    relaxkit.compile(adder(1))
    assert len(builds) == 1 and not open_to_others()

    left = [f"{'0' * 32}.entry", f".{'0' * 16}.partial", f"{cache.KERNELS}/{'1' * 32}.entry"]
    for name in (*left, "notes.txt"):
        (cache_folder / name).touch()
    relaxkit.compile(adder(2))
    assert open_to_others() == {"notes.txt"}


def test_a_folder_that_cannot_be_written(builds, cache_folder):
    cache_folder.write_text("a file is in the way")
    assert added(relaxkit.compile(adder(1))) == 1


def test_a_full_disk(builds, cache_folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        model = relaxkit.compile(adder(3, 2**19))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert added(model) == 3 and not entries(cache_folder)


def test_processes_that_start_together_compile_once_after_one_was_killed(builds, cache_folder, tmp_path):
    script = """
    import os, sys, relaxkit
    from relaxkit.storage import cache, draft
    from tests.runtime.models import assert_right
    if sys.argv[2] == "killed":
        draft.Draft.finish = lambda *_: os._exit(0)
    assert_right(relaxkit.compile(sys.argv[1]))
    print("relaxkit.compiler.driver" in sys.modules)
    """
    path = write(encoder(), tmp_path / "encoder.onnx")
    in_new_process(script, path, "killed")
    assert [entry.suffix for entry in entries(cache_folder)] == [".partial"]
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(lambda _: in_new_process(script, path, "whole"), range(2))) == [
            "False",
            "True",
        ]
    assert_right(relaxkit.compile(path), weight=WEIGHT)
    assert not builds and [entry.suffix for entry in entries(cache_folder)] == [".entry"]


def test_the_compiler_works_after_its_pages_were_released():
    relaxkit.compile(encoder(), cache=False)
    native.release_compiler_pages()
    assert_right(relaxkit.compile(encoder(), cache=False))
