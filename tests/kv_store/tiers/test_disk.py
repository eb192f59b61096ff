import os
import random
import signal
import stat
import subprocess
import sys
import time
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from xxhash import xxh3_128_digest

from farspan.kv_store.tiers.block_file import BlockFormat
from farspan.kv_store.tiers.disk import DiskTier

FORM = BlockFormat("a model", [3000, 1000])

# Writes blocks without end, from the number given on.
WRITER = """
import itertools, sys
from hashlib import sha256
from pathlib import Path
import numpy as np
from farspan.kv_store.tiers.block_file import BlockFormat
from farspan.kv_store.tiers.disk import DiskTier

disk = DiskTier(Path(sys.argv[1]), int(sys.argv[2]), BlockFormat("a model", [3000, 1000]))
for number in itertools.count(int(sys.argv[3])):
    name = sha256(b"%d" % number).digest()
    disk.write(name, np.frombuffer(name * 125, np.uint8))
    if disk.num_written == 60:
        print(flush=True)
"""


def name(number):
    return sha256(b"%d" % number).digest()


def content(block_hash):
    return np.frombuffer(block_hash * 125, np.uint8)


def write(disk, numbers):
    for number in numbers:
        disk.write(name(number), content(name(number)))


def holds(disk, block_hash):
    block = np.zeros(4000, np.uint8)
    is_read = disk.read(block_hash, block, 2)
    assert not is_read or np.array_equal(block, content(block_hash))
    return is_read


def test_the_format_is_the_documented_one(tmp_path):
    disk = DiskTier(tmp_path, 1 << 20, BlockFormat("model", [3, 2]))
    disk.write(bytes(range(32)), np.frombuffer(b"abcde", np.uint8))
    layout = sha256(b"\3\0\0\0\0\0\0\0\2\0\0\0\0\0\0\0model").digest()
    header = b"FARSPANK\1\0\0\0\2\0\0\0" + layout + bytes(range(32))
    first, second = xxh3_128_digest(header + b"\0\0\0\0abc"), xxh3_128_digest(header + b"\1\0\0\0de")
    path = tmp_path / f"farspan-kv-{os.geteuid()}" / f"v1-{layout.hex()[:32]}" / "00" / bytes(range(32)).hex()
    assert path.read_bytes() == header + b"abc" + first + b"de" + second
    assert second.hex() == "1c5d6c40107adf22ad2aec213cd11425"


def test_a_change_to_any_byte_is_a_miss(tmp_path):
    disk, block = DiskTier(tmp_path, 1 << 20, BlockFormat("model", [3, 2])), np.frombuffer(b"abcde", np.uint8)
    path = Path(disk.path(name(0)))
    for offset in range(disk.form.file_bytes):
        disk.write(name(0), block)
        assert disk.read(name(0), np.zeros(5, np.uint8), 2)
        data = bytearray(path.read_bytes())
        data[offset] ^= 0x10
        path.write_bytes(data)
        assert not disk.read(name(0), np.zeros(5, np.uint8), 2) and not path.exists()


def test_a_section_read_alone_still_tells_a_foreign_block(tmp_path):
    disk, other = DiskTier(tmp_path, 1 << 20, FORM), DiskTier(tmp_path, 1 << 20, BlockFormat("another", [3000, 1000]))
    write(disk, range(5))
    write(other, [1])
    os.replace(other.path(name(1)), disk.path(name(1)))
    os.replace(disk.path(name(4)), disk.path(name(2)))
    targets = np.zeros((5, 2, 500), np.uint8)
    assert disk.read_sections(1, [(name(n), list(targets[n])) for n in range(5)]) == [True, False, False, True, False]
    assert np.array_equal(targets[3].ravel(), content(name(3))[3000:])


def test_everything_is_private_whatever_the_umask(tmp_path):
    earlier = os.umask(0)
    try:
        write(DiskTier(tmp_path, 1 << 20, FORM), [0])
    finally:
        os.umask(earlier)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_a_folder_that_is_a_link_is_refused(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / f"farspan-kv-{os.geteuid()}").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(PermissionError):
        DiskTier(tmp_path, 1 << 20, FORM)


def test_a_sweep_takes_unused_blocks_then_tails_and_spares_what_is_needed(tmp_path):
    (tmp_path / "notes.txt").write_text("not ours")
    disk = DiskTier(tmp_path, 10 * FORM.file_bytes, FORM, needed={name(9)})
    write(disk, range(10))
    for number in (8, 9):
        os.utime(disk.path(name(number)), (0, 0))
    disk.touch([name(number) for number in range(8)])
    disk.take_changes()
    write(disk, [10])
    assert disk.take_changes() == {name(7), name(8), name(10)}
    assert [number for number in range(11) if not holds(disk, name(number))] == [7, 8]
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("usage", [b"", b"nonsense"])
def test_a_lost_total_is_counted_again(tmp_path, usage):
    disk = DiskTier(tmp_path, 10 * FORM.file_bytes, FORM)
    write(disk, range(8))
    (disk.folder.root / "usage").write_bytes(usage)
    write(disk, range(8, 16))
    assert 8 <= sum(holds(disk, name(number)) for number in range(16)) <= 10


def test_writers_that_share_a_folder_keep_its_cap_and_may_be_killed_at_any_point(tmp_path):
    cap, rng = 30 * FORM.file_bytes, random.Random(0)
    command = [sys.executable, "-c", WRITER, str(tmp_path), str(cap)]
    writers = [subprocess.Popen([*command, str(n * 10**9)], stdout=subprocess.PIPE) for n in range(3)]
    disk = DiskTier(tmp_path, cap, FORM)

    def check():
        files = list(tmp_path.glob("*/*/*/*"))
        assert cap / 2 < sum(path.stat().st_size for path in files) <= cap
        assert all(holds(disk, bytes.fromhex(path.name)) for path in files if not path.suffix)

    try:
        assert all(writer.stdout.readline() for writer in writers)
        for _ in range(20):  # a stopped writer leaves what a killed one would
            time.sleep(rng.random() / 100)
            for writer in writers:
                writer.send_signal(signal.SIGSTOP)
                os.waitpid(writer.pid, os.WUNTRACED)
            check()
            for writer in writers:
                writer.send_signal(signal.SIGCONT)
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    write(disk, [-1])
    check()
    assert holds(disk, name(-1)) and disk.num_errors == 0

    partial = Path(disk.path(name(-1)) + ".0.partial")
    partial.touch()
    os.utime(partial, (0, 0))
    disk.survey()
    assert not partial.exists()
