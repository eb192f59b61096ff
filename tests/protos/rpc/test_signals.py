"""A service ends when it is told to, whatever it is stuck in."""

import signal
import subprocess
import sys

import pytest

SERVICE = """
import asyncio, sys, threading, uvloop
from farspan.rpc import signals

signals.EXIT_TIMEOUT_S = 0.2
stuck_in, drain_s = sys.argv[1], float(sys.argv[2])

async def main():
    signals.stop_on_signals(stop := asyncio.Event(), drain_s)
    print(flush=True)
    await stop.wait()
    print(flush=True)
    if stuck_in == "a task":
        await asyncio.Event().wait()
    elif stuck_in == "the loop":
        while not threading.Event().wait(0.1):  # CPython misses a signal that comes just before an endless wait
            pass
    threading.Thread(target=threading.Event().wait).start()

uvloop.run(main())
"""


@pytest.mark.parametrize(("stuck_in", "drain_s"), [("a task", 3600), ("the loop", 3600), ("exit", 3600), ("exit", 0)])
def test_a_second_sigterm_or_the_deadline_ends_a_stuck_service(stuck_in, drain_s):
    argv = [sys.executable, "-c", SERVICE, stuck_in, str(drain_s)]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            for _ in range(2 if drain_s else 1):
                assert process.stdout.readline() == "\n"
                process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 1 and "most recent call first" in process.stderr.read()
        finally:
            process.kill()
