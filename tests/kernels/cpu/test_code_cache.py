import ctypes
import shutil

import pytest

from farspan.kernels import disk_cache
from farspan.kernels.cpu.runtime import compiler


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FARSPAN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def answer(number, variant=""):
    """What the loaded function returns: `number` if it was compiled now, an earlier one if it came from the cache."""
    address = compiler.load(__name__, variant, "answer", lambda: [f"define i64 @answer() {{ ret i64 {number} }}"])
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


@pytest.mark.parametrize(
    ("edited", "compiles"), [("cpu/gemm/tiles/amx.py", True), ("specs.py", True), ("triton/rope.py", False)]
)
def test_an_edit_to_any_source_of_the_cpu_kernels_compiles_afresh(cache, tmp_path, monkeypatch, edited, compiles):
    """Whether or not, and however, the compiled module imports it."""
    package = shutil.copytree(disk_cache._KERNELS, tmp_path / "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(disk_cache, "_KERNELS", package)
    monkeypatch.setattr(compiler, "source_digest", disk_cache.source_digest.__wrapped__)
    assert [answer(1), answer(2)] == [1, 1]
    with open(package / edited, "a") as file:
        file.write("EDITED = True\n")
    assert answer(3) == (3 if compiles else 1)
