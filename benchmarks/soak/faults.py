"""What is done to the services under the crowd, and the proof that it caught requests in mid-flight."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM, Signals

import psutil

from benchmarks.soak.crowd import Attempt, Crowd, Habit, Outage
from benchmarks.soak.deployment import WORKERS, Deployment, SoakError, until

_SETTLING_S = 0.3  # for what the victim sent before it was stopped to reach the clients
_MAX_TRIES = 3


@dataclass(frozen=True, slots=True)
class Caught:
    """The patient clients' requests at the moment of a fault, which have all ended since."""

    streaming: list[Attempt]
    arriving: list[Attempt]  # sent after the victim had stopped
    num_failovers: int


def _resumed(caught: Caught) -> int:
    return caught.num_failovers


def _streams_completed(caught: Caught) -> int:
    return sum(attempt.transcript.is_complete for attempt in caught.streaming)


def _streams_cut(caught: Caught) -> int:
    return len(caught.streaming) - _streams_completed(caught)


def _arrivals_completed(caught: Caught) -> int:
    return sum(attempt.transcript.is_complete for attempt in caught.arriving)


@dataclass(frozen=True, slots=True)
class Fault:
    victims: tuple[str, ...]
    signal: Signals
    witnesses: Callable[[Caught], int]

    def __str__(self) -> str:
        return f"{self.signal.name} to {' and '.join(self.victims)}"


# The gateway comes first, so that its successor lives through the others and shows what they leave behind.
KILLS = (
    Fault(("gateway",), SIGKILL, _streams_cut),
    Fault(("parser",), SIGKILL, _streams_completed),
    Fault(("preprocessor",), SIGKILL, _arrivals_completed),
    Fault(("redis",), SIGKILL, _arrivals_completed),
    Fault(WORKERS[:1], SIGKILL, _resumed),
)
FAULTS = (
    *KILLS,
    Fault(WORKERS, SIGKILL, _resumed),
    Fault(WORKERS[1:], SIGSTOP, _resumed),
    Fault(("parser",), SIGSTOP, _streams_completed),
    Fault(WORKERS[1:], SIGTERM, _streams_completed),
    Fault(("preprocessor",), SIGSTOP, _arrivals_completed),
    Fault(("gateway",), SIGTERM, _streams_completed),
)


@dataclass(frozen=True, slots=True)
class Blow:
    fault: Fault
    num_witnesses: int
    num_restarts: int  # by the supervisor
    recovery_s: float  # until the deployment was whole, and all the requests that were open had ended


async def inflict(fault: Fault, deployment: Deployment, crowd: Crowd) -> list[Blow]:
    """It tries again if it caught no request, and returns when all is well again."""
    blows: list[Blow] = []
    while not any(blow.num_witnesses for blow in blows):
        if len(blows) == _MAX_TRIES:
            raise SoakError(f"{fault} caught no request in mid-flight")
        blows.append(await _strike(fault, deployment, crowd))
    return blows


async def _strike(fault: Fault, deployment: Deployment, crowd: Crowd) -> Blow:
    def patient(holds: Callable[[Attempt], bool]) -> list[Attempt]:
        return [attempt for attempt in crowd.open if attempt.habit is Habit.PATIENT and holds(attempt)]

    def arrivals() -> list[Attempt]:
        return patient(lambda attempt: attempt.began_at > stopped_at)

    failovers_before = await deployment.metric("request_failovers_total")
    await until(lambda: len(patient(lambda attempt: attempt.is_in_mid_stream)) >= 4, "streams to flow")
    victims = [deployment.processes()[name] for name in fault.victims]
    outage = Outage(cuts_streams=fault.witnesses is _streams_cut)
    if fault.victims in (("gateway",), WORKERS):
        crowd.outages.append(outage)

    # Stopping the victim first fixes the moment of its death, and lets us see which requests it takes by surprise.
    _send(victims, SIGSTOP)
    stopped_at = time.monotonic()
    await asyncio.sleep(_SETTLING_S)
    if fault.witnesses is _arrivals_completed:
        await until(lambda: bool(arrivals()), "a new request")
    streaming, arriving, were_open = patient(lambda attempt: attempt.is_in_mid_stream), arrivals(), set(crowd.open)
    _send(victims, fault.signal)
    if fault.signal == SIGTERM:
        _send(victims, SIGCONT)
    num_restarts = await _see_out(fault, victims, deployment, crowd)
    await until(deployment.is_whole, f"the server to recover from {fault}")
    outage.ended_at = time.monotonic()
    await crowd.outlast(were_open)
    num_failovers = await deployment.metric("request_failovers_total") - failovers_before
    num_witnesses = fault.witnesses(Caught(streaming, arriving, num_failovers))
    return Blow(fault, num_witnesses, num_restarts, time.monotonic() - stopped_at)


async def _see_out(fault: Fault, victims: list[psutil.Process], deployment: Deployment, crowd: Crowd) -> int:
    """Wait until the fault has had its effect, and undo what the supervisor does not. Returns its restarts."""

    async def has_lost_a_worker() -> bool:
        return await deployment.metric("num_workers") < len(WORKERS)

    if fault.victims == ("redis",):
        killed_at = time.monotonic()
        await until(
            lambda: any(it.began_at > killed_at and it.transcript.is_accepted for it in crowd.open),
            "a request to be routed without Redis",
        )
        deployment.start_redis()
        return 0
    if fault.signal == SIGSTOP and fault.victims[0] in WORKERS:
        await until(has_lost_a_worker, "the gateway to give up on a frozen worker")
        _send(victims, SIGCONT)
        return 0
    await until(lambda: not any(victim.is_running() for victim in victims), f"the end of the victim of {fault}")
    await until(lambda: deployment.processes().keys() >= set(fault.victims), f"a restart after {fault}")
    return len(victims)


def _send(processes: list[psutil.Process], signal: Signals) -> None:
    for process in processes:
        process.send_signal(signal)
