"""Runs checks in child processes, where a pattern that backtracks can be stopped, and holds no GIL of ours."""

import json
import logging
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import grpc

from farspan.common import limits
from farspan.parser_service.checks.collector import Finished
from farspan.protos.v1.common_pb2 import Failure

logger = logging.getLogger(__name__)

INVALID_OUTPUT = "invalid_output"
_QUICK_S = 0.02


class _Child:
    """One process that checks values in turn. Only its `thread` uses it."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "checks")
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> "subprocess.Popen[bytes]":
        if self._process and self._process.poll() is not None:
            self._discard(self._process)
        if self._process is None:
            command = [sys.executable, "-P", "-m", "farspan.parser_service.checks.child"]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self._process

    def find_problem(self, value: Finished, limit_s: float) -> str | None:
        """What is wrong with the value, "" if nothing is, or None if time or memory ran out."""
        kind = value.check.WhichOneof("rule")
        job = [kind, getattr(value.check, kind or "param"), value.text, bool(value.check.tool), limit_s]
        process = self.start()
        assert process.stdin and process.stdout
        try:
            process.stdin.write(json.dumps(job).encode() + b"\n")
            process.stdin.flush()
            problem: str | None = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            self._discard(process)
            logger.warning("the process that checks output ended with status %s", process.returncode)
            return None
        return problem

    def _discard(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = None
        with suppress(OSError), process:
            process.kill()


class Checker:
    """Checks values in two queues. One that is not done in milliseconds moves to the second, so few wait behind it."""

    def __init__(self) -> None:
        self._quick, self._slow = _Child(), _Child()
        self._quick.thread.submit(self._quick.start)

    def check(self, values: Sequence[Finished]) -> Future[Failure | None]:
        """The failure of the first value that does not pass. Cancelling the future drops the work that is left."""
        verdict = Future[Failure | None]()
        self._quick.thread.submit(self._run, self._quick, values, verdict)
        return verdict

    def _run(self, child: _Child, values: Sequence[Finished], verdict: Future[Failure | None]) -> None:
        failure = None
        for index, value in enumerate(values):
            if verdict.cancelled():
                return
            try:
                problem = child.find_problem(value, _QUICK_S if child is self._quick else limits.CHECK_TIME.maximum)
            except OSError:
                logger.exception("the process that checks output could not start")
                problem = "could not be checked; the parser's log has the details"
            if problem is None and child is self._quick:
                self._slow.thread.submit(self._run, self._slow, values[index:], verdict)
                return
            if problem != "":
                failure = _failure(value, problem or f"could not be checked within the limit of {limits.CHECK_TIME}")
                break
        with suppress(InvalidStateError):  # cancelled meanwhile
            verdict.set_result(failure)


@cache
def shared_checker() -> Checker:
    """This process's checker. Its children end when their input closes."""
    return Checker()


def _failure(value: Finished, problem: str) -> Failure:
    check = value.check
    message = f"{check.param} was not met: the model's {'call' if check.tool else 'reply'} {problem}"
    return Failure(code=grpc.StatusCode.INTERNAL.value[0], message=message, param=check.param, reason=INVALID_OUTPUT)
