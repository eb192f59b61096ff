"""The clients. Each sends one request after another, with a habit drawn for each, and judges what comes back."""

import asyncio
import gc
import math
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from enum import StrEnum
from random import Random

import grpc

from benchmarks.soak.apis import Api, Grpc, Http
from benchmarks.soak.cases import KINDS, Case, bad_cases
from benchmarks.soak.deployment import PATIENCE_S, Deployment, until
from benchmarks.soak.transcript import Transcript

NUM_CLIENTS = 256
_NUM_TENANTS = 4
_BACK_OFF_S = 1.0


class Habit(StrEnum):
    PATIENT = "patient"
    UNSTREAMED = "unstreamed"  # over HTTP
    SLOW = "slow reader"
    LEAVES_AT_ONCE = "cancelled before it was accepted"
    LEAVES_QUEUE = "cancelled before its first token"
    LEAVES_STREAM = "cancelled in mid-stream"
    DEADLINE = "deadline after it was accepted"
    BAD = "bad request"


_WEIGHTS = dict.fromkeys(Habit, 1) | {Habit.PATIENT: 7}
# The table of what must have happened. A habit counts when it had its effect, and a kind when its reply was complete.
SIGHTS = tuple(
    (row, api.name)
    for row in (*KINDS, *Habit, "cache hit")
    for api in (Http, Grpc)
    if (row, api) != (Habit.UNSTREAMED, Grpc)
)


@dataclass(eq=False, slots=True)
class Attempt:
    case: Case
    habit: Habit
    transcript: Transcript
    began_at: float = field(default_factory=time.monotonic)
    was_disturbed: bool = False  # by its habit, at the stage that the habit names

    @property
    def is_in_mid_stream(self) -> bool:
        return 0 < self.transcript.num_tokens < sum(len(answer.token_ids) for answer in self.case.solo)


@dataclass(slots=True)
class Outage:
    """A time in which a request may be told that the server is unavailable."""

    cuts_streams: bool  # or else it only refuses new requests
    ended_at: float = math.inf


class Crowd:
    def __init__(self, deployment: Deployment, cases: list[Case], rng: Random) -> None:
        self.open: set[Attempt] = set()
        self.outages: list[Outage] = []
        self.seen: Counter[tuple[str, str]] = Counter()  # by the entries of `SIGHTS`
        self.endings: Counter[str] = Counter()
        self.problems: Counter[str] = Counter()
        self.peak_open = 0
        self._deployment = deployment
        self._cases, self._bad_cases = cases, bad_cases()
        self._rng = rng
        self._is_leaving = False
        self._usual_s = 1.0  # that a reply has lately taken

    @asynccontextmanager
    async def present(self) -> AsyncIterator[None]:
        """The clients are at work inside. At the end, each finishes its request and hangs up."""
        self._is_leaving = False
        clients = [
            asyncio.create_task(self._client((Http, Grpc)[number % 2](self._deployment), Random(self._rng.random())))
            for number in range(NUM_CLIENTS)
        ]
        try:
            yield
            self._is_leaving = True
            await asyncio.gather(*clients)
        finally:
            for client in clients:
                client.cancel()
            await asyncio.wait(clients)
            gc.collect()  # gRPC keeps a connection open for as long as any of its calls exists

    async def outlast(self, attempts: set[Attempt]) -> None:
        await until(lambda: self.open.isdisjoint(attempts), "open requests to end", 2 * PATIENCE_S)

    async def _client(self, api: Api, rng: Random) -> None:
        habits = [habit for habit in Habit if (habit, api.name) in SIGHTS]
        try:
            while not self._is_leaving:
                (habit,) = rng.choices(habits, [_WEIGHTS[habit] for habit in habits])
                case = rng.choice(self._bad_cases if habit is Habit.BAD else self._cases)
                self.open.add(attempt := Attempt(case, habit, Transcript(case.body.get("n", 1))))
                self.peak_open = max(self.peak_open, len(self.open))
                try:
                    async with asyncio.timeout(PATIENCE_S):
                        await self._make(attempt, api, Random(rng.random()))
                except TimeoutError:
                    attempt.transcript.violations.append("it hung")
                self._judge(attempt, api.name)
                self.open.remove(attempt)
                if attempt.transcript.error and attempt.transcript.error[0] == grpc.StatusCode.UNAVAILABLE:
                    await asyncio.sleep(_BACK_OFF_S * rng.random())
        finally:
            await api.aclose()

    async def _make(self, attempt: Attempt, api: Api, rng: Random) -> None:
        habit, transcript = attempt.habit, attempt.transcript
        body = attempt.case.body | {"cache_salt": f"tenant {rng.randrange(_NUM_TENANTS)}"}
        body |= {"stream": False} if habit is Habit.UNSTREAMED else {}
        timeout_s = self._usual_s * rng.uniform(0.01, 1.2) if habit is Habit.DEADLINE else None
        leaves_in_s = 10 ** rng.uniform(-4, -1) if habit is Habit.LEAVES_AT_ONCE else None
        mark = rng.randint(1, 20)  # the token at which it leaves, or stalls
        with suppress(TimeoutError):
            async with asyncio.timeout(leaves_in_s), aclosing(api.send(body, transcript, timeout_s)) as messages:
                async for _ in messages:
                    if habit is Habit.LEAVES_QUEUE:
                        attempt.was_disturbed = not transcript.num_tokens
                        await asyncio.sleep(self._usual_s * rng.random() ** 4)  # some go on to prefill, and beyond
                        return
                    if transcript.num_tokens >= mark and attempt.is_in_mid_stream and not attempt.was_disturbed:
                        attempt.was_disturbed = habit in (Habit.LEAVES_STREAM, Habit.SLOW)
                        if habit is Habit.LEAVES_STREAM:
                            return
                        if habit is Habit.SLOW:
                            await asyncio.sleep(rng.uniform(0.5, 2))
            transcript.require(transcript.has_ended, "its stream closed with neither a finish nor an error")
            return
        attempt.was_disturbed = not transcript.is_accepted

    def _judge(self, attempt: Attempt, api: str) -> None:
        case, habit, transcript = attempt.case, attempt.habit, attempt.transcript
        transcript.require(not (case.refusal and transcript.is_accepted), "it was accepted")
        for index, answer in transcript.answers.items() if case.solo else ():
            departures = answer.departures(case.solo[index])
            transcript.require(not departures, f"it differs from its solo run in {', '.join(departures)}")
        sights: list[str] = []
        if transcript.is_complete:
            ending, sights = "complete", [case.kind, *["cache hit"] * bool(transcript.num_cached_tokens)]
            if habit in (Habit.PATIENT, Habit.UNSTREAMED) or (habit is Habit.SLOW and attempt.was_disturbed):
                sights.append(habit)
            if habit is Habit.PATIENT:
                self._usual_s += (time.monotonic() - attempt.began_at - self._usual_s) / 20
        elif transcript.error is None:
            ending, sights = "cancelled", [habit] * attempt.was_disturbed
        else:
            ending = self._cause_of_failure(attempt, *transcript.error)
            sights = [habit] * (ending == "refused" or (ending == "out of time" and transcript.is_accepted))
        self.endings[ending] += 1
        self.seen.update((sight, api) for sight in sights)
        self.problems.update(f"{case.kind} by {api}: {violation}" for violation in set(transcript.violations))

    def _cause_of_failure(self, attempt: Attempt, status: grpc.StatusCode, message: str) -> str:
        refusal, transcript = attempt.case.refusal, attempt.transcript
        if refusal and status == refusal[0] and refusal[1] in message:
            return "refused"
        if attempt.habit is Habit.DEADLINE and status == grpc.StatusCode.DEADLINE_EXCEEDED:
            return "out of time"
        outages = [outage for outage in self.outages if attempt.began_at <= outage.ended_at]
        if transcript.is_accepted:
            is_excused = status == grpc.StatusCode.UNAVAILABLE and any(outage.cuts_streams for outage in outages)
        else:  # gRPC itself cancels the calls that reach a server just as it stops listening
            is_excused = status in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED) and bool(outages)
        if is_excused:
            return "unavailable in an outage"
        transcript.violations.append(f"it failed with no good cause: {status.name}, {message}")
        return "failed"
