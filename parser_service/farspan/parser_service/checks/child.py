"""The process that checks values: one line of JSON in, and one out."""

import json
import resource
import signal
import sys

from farspan.parser_service.checks.rules import find_problem

_MAX_DATA_BYTES = 1 << 30
_GRACE_S = 1.0


class _OutOfTime(BaseException):
    pass


def _interrupt(*_: object) -> None:
    raise _OutOfTime


def _answer(kind: str, rule: str, text: str, is_call: bool, limit_s: float) -> str | None:
    """Both timers count processor time. The second ends the process, if native code does not return to Python."""
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, limit_s)
            signal.setitimer(signal.ITIMER_VIRTUAL, limit_s + _GRACE_S)
            return find_problem(kind, rule, text, is_call)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except (_OutOfTime, MemoryError):
        return None
    except Exception as error:  # its text may quote the rule or the value
        return f"could not be checked ({type(error).__name__})"
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, _interrupt)
    hard_limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if not 0 <= hard_limit < _MAX_DATA_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_DATA_BYTES, hard_limit))
    sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(10_000)  # jsonschema takes several frames for each level of a value
    for line in sys.stdin.buffer:
        print(json.dumps(_answer(*json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
