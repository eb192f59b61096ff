"""Lets the work on one request be interrupted: when its caller has left, or when its lane's time is used up."""

import math
import time
from contextvars import ContextVar
from dataclasses import dataclass


class Interrupted(BaseException):
    """Not an `Exception`, so that nothing takes it for a fault of the request."""


@dataclass(slots=True)
class TimeSlice:
    ends_at: float = math.inf  # in the thread's CPU time


current: ContextVar[TimeSlice | None] = ContextVar("time_slice", default=None)


def check_time(expected_s: float = 0.0) -> None:
    """Call it between pieces of long work, with the next piece's cost if that is known."""
    if (given := current.get()) and time.thread_time() + expected_s > given.ends_at:
        raise Interrupted
