import ctypes
import importlib
import sys

import pytest

from farspan.kernels.cpu.runtime import compiler


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FARSPAN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def answer(number, variant="", module=__name__):
    """What the loaded function returns: `number` if it was compiled now, an earlier one if it came from the cache."""
    (address,) = compiler.load(module, variant, ["answer"], lambda: [f"define i64 @answer() {{ ret i64 {number} }}"])
    return ctypes.CFUNCTYPE(ctypes.c_int64)(address)()


def test_code_is_compiled_once_for_each_variant(cache):
    assert [answer(1), answer(2), answer(3, "other"), answer(4, "other")] == [1, 1, 3, 3]


def test_a_damaged_file_is_replaced(cache):
    answer(1)
    (file,) = (cache / "kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-1])
    assert [answer(2), answer(3)] == [2, 2]


def test_a_cache_that_cannot_be_written_only_costs_time(cache):
    cache.write_text("a file where the folder should be")
    assert [answer(1), answer(2)] == [1, 2]


def test_an_edit_to_an_imported_file_compiles_afresh(cache, tmp_path, monkeypatch):
    package = tmp_path / "farspan"
    package.mkdir()
    (package / "probe.py").write_text("from farspan.probe_sizes import SIZE\n")
    (package / "probe_sizes.py").write_text("SIZE = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        importlib.import_module("farspan.probe")
        assert answer(1, module="farspan.probe") == 1
        compiler._source_digest.cache_clear()
        assert answer(2, module="farspan.probe") == 1
        (package / "probe_sizes.py").write_text("SIZE = 2\n")
        compiler._source_digest.cache_clear()
        assert answer(3, module="farspan.probe") == 3
    finally:
        del sys.modules["farspan.probe"], sys.modules["farspan.probe_sizes"]
