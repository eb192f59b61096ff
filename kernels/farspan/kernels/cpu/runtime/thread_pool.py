"""The native side of the thread pool, and the workspace from which a kernel call reserves scratch memory.

A job is a count of tasks. Threads claim them one at a time, so a job never waits for a thread that has not started
one. The caller works too, and finishes alone if it must.
"""

import time
from typing import Any

from numba import types

from farspan.kernels.cpu.runtime.intrinsics import (
    atomic_add,
    atomic_load,
    atomic_swap,
    bind,
    int64s,
    invoke,
    native,
    pause,
    stack_words,
)

# A pool's fields, as byte offsets. Those that different threads write are in different cache lines.
_UNCLAIMED, _CODE, _DATA, _COUNT = 0, 8, 16, 24
_UNFINISHED = 128
_SLEEPERS = 256
_OWNED = 384
POOL_BYTES = 4096
MAX_THREADS = 512

# The 64-bit words of a call's context, of which each calling thread has its own.
POOL, THREADS, WAKE_FD, WORKSPACE, WORKSPACE_BYTES, RESERVED_BYTES = range(6)
CONTEXT_WORDS = 6

_SPIN_NS = 300_000  # longer than the gaps between the ops of a step, and much shorter than the step
_CLOCK = time.CLOCK_MONOTONIC

_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))
_usleep = types.ExternalFunction("usleep", types.int32(types.int32))
_read = types.ExternalFunction("read", types.int64(types.int32, types.int64, types.int64))
_write = types.ExternalFunction("write", types.int64(types.int32, types.int64, types.int64))


@native
def thread_count(context: int) -> int:
    """The pool's size. Each running task of a job has a distinct thread number below it."""
    count: int = int64s(context)[THREADS]
    return count


@native
def reserve(context: int, size: int) -> int:
    """The address of `size` uninitialized bytes, aligned to 64. Check `out_of_workspace` before using any."""
    words = int64s(context)
    start: int = words[WORKSPACE] + words[RESERVED_BYTES]
    words[RESERVED_BYTES] += (size + 63) & -64
    return start


@native
def out_of_workspace(context: int) -> bool:
    """Whether reservations exceed the workspace. If so the kernel must return, and is rerun with a larger one."""
    return bool(int64s(context)[RESERVED_BYTES] > int64s(context)[WORKSPACE_BYTES])


@native
def parallel(context: int, task: Any, count: int, args: tuple[Any, ...]) -> None:
    """Run `task(index, thread, *args)` for every index below `count`, starting them in ascending order."""
    code, data = bind(task, args)
    _run_job(context, code, data, count)


@native
def serve(pool: int, wake_fd: int, thread: int) -> None:
    """A pool thread's main loop: run tasks, spin briefly, then sleep until a byte arrives on `wake_fd`."""
    byte = stack_words()
    while True:
        while _run_task(pool, thread):
            pass
        deadline = _now_ns() + _SPIN_NS
        while atomic_load(pool + _UNCLAIMED) <= 0:
            pause()
            if _now_ns() > deadline:
                atomic_add(pool + _SLEEPERS, 1)
                while _read(wake_fd, byte, 1) != 1:
                    _usleep(1000)
                break


@native
def _run_job(context: int, code: int, data: int, count: int) -> None:
    pool = int64s(context)[POOL]
    # While another caller owns the pool, this one works alone.
    if count <= 1 or thread_count(context) == 1 or atomic_swap(pool + _OWNED, 1) == 1:
        for index in range(count):
            invoke(code, (data, index, 0))
        return
    int64s(pool + _CODE)[0], int64s(pool + _DATA)[0], int64s(pool + _COUNT)[0] = code, data, count
    atomic_swap(pool + _UNFINISHED, count)
    atomic_swap(pool + _UNCLAIMED, count)
    while True:
        # Checked before every task, since a thread may have been going to sleep when the job started.
        if atomic_load(pool + _SLEEPERS) > 0:
            _write(int64s(context)[WAKE_FD], pool, atomic_swap(pool + _SLEEPERS, 0))
        if not _run_task(pool, 0):
            break
    deadline = _now_ns() + _SPIN_NS
    while atomic_load(pool + _UNFINISHED) > 0:
        pause()
        if _now_ns() > deadline:
            _usleep(20)  # frees this core, in case the last task's thread was descheduled
    atomic_swap(pool + _OWNED, 0)


@native
def _run_task(pool: int, thread: int) -> bool:
    unclaimed = atomic_add(pool + _UNCLAIMED, -1)
    if unclaimed <= 0:
        return False
    # The job cannot end before this task does, so its description cannot change from here on.
    invoke(int64s(pool + _CODE)[0], (int64s(pool + _DATA)[0], int64s(pool + _COUNT)[0] - unclaimed, thread))
    atomic_add(pool + _UNFINISHED, -1)
    return True


@native
def _now_ns() -> int:
    timespec = stack_words()
    _clock_gettime(_CLOCK, timespec)
    now: int = int64s(timespec)[0] * 1_000_000_000 + int64s(timespec)[1]
    return now
