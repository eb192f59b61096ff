"""How SIGTERM and SIGINT stop a service: gracefully, then at once, and by a deadline in any case."""

import asyncio
import faulthandler
import math
import signal
import time

EXIT_TIMEOUT_S = 10.0
_STDERR = 2


def stop_on_signals(stop: asyncio.Event, drain_s: float = 0.0) -> asyncio.Event:
    """Has SIGTERM and SIGINT set `stop`. Call it on the main thread's loop.

    Returns an event that ends a drain early, which SIGINT or a second SIGTERM sets. A process that is still there
    `EXIT_TIMEOUT_S` after that, or after `drain_s`, prints its threads' stacks and exits with status 1.
    """
    loop, force_stop, deadline = asyncio.get_running_loop(), asyncio.Event(), math.inf

    def handle(number: int, frame: object) -> None:
        nonlocal deadline
        is_forced = number == signal.SIGINT or deadline < math.inf
        timeout_s = EXIT_TIMEOUT_S + (0.0 if is_forced else drain_s)
        if time.monotonic() + timeout_s < deadline:
            deadline = time.monotonic() + timeout_s
            faulthandler.dump_traceback_later(timeout_s, exit=True, file=_STDERR)  # its thread does not need the GIL
        if not loop.is_closed():
            for event in (force_stop, stop) if is_forced else (stop,):
                loop.call_soon_threadsafe(event.set)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)  # the loop's own handlers do not run while it is blocked, or once it has ended
    return force_stop
