"""One soak: solo runs, calm rounds, and a round of faults. Each round ends with an audit."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from itertools import cycle
from random import Random

from benchmarks.harness.abusers import ABUSERS, Target
from benchmarks.soak.apis import Grpc
from benchmarks.soak.audit import Audit, Censuses, take_censuses
from benchmarks.soak.cases import good_cases
from benchmarks.soak.crowd import SIGHTS, Crowd
from benchmarks.soak.deployment import MAX_MODEL_LEN, Deployment, SoakError, deployed, until
from benchmarks.soak.faults import FAULTS, KILLS, Blow, inflict

_ABUSE_SCALE = 0.02


@dataclass(frozen=True, slots=True)
class Plan:
    """Times are the least: a round goes on until all that it is for has happened."""

    seed: int = 0
    num_cases_each: int = 4
    num_calm_rounds: int = 1
    calm_round_s: float = 0.0
    faults_s: float = 0.0
    flags: Sequence[str] = ()  # of `farspan serve`


@dataclass(frozen=True, slots=True)
class Rest:
    num_requests: int  # so far
    censuses: Censuses


@dataclass(slots=True)
class Report:
    crowd: Crowd
    rests: list[Rest] = field(default_factory=list)  # after each calm round, and then after the faults
    blows: list[Blow] = field(default_factory=list)
    num_preemptions: int = 0  # in the calm rounds
    problems: Counter[str] = field(default_factory=Counter)


async def soak(plan: Plan) -> Report:
    rng = Random(plan.seed)
    async with deployed(plan.flags) as deployment:
        async with aclosing(Grpc(deployment)) as api:
            cases = await good_cases(api, rng, plan.num_cases_each)
        report = Report(Crowd(deployment, cases, rng))
        try:
            await _run_rounds(plan, deployment, report)
        except SoakError as error:
            report.problems[str(error)] += 1
        report.problems += report.crowd.problems + _problems_in_log(deployment.log, report.blows)
    return report


async def _run_rounds(plan: Plan, deployment: Deployment, report: Report) -> None:
    crowd, audit = report.crowd, Audit(deployment, await take_censuses(deployment))

    async def rest() -> None:
        censuses, held = await audit.at_rest()
        report.rests.append(Rest(crowd.endings.total(), censuses))
        if held:
            raise SoakError("; ".join(held))

    async def has_preempted() -> bool:
        report.num_preemptions = await deployment.metric("num_preemptions_total")
        return report.num_preemptions > 0

    for number in range(plan.num_calm_rounds):
        async with crowd.present(), _abused(deployment, report):
            await asyncio.gather(asyncio.sleep(plan.calm_round_s), *([] if number else [audit.prove_sight()]))
            await until(has_preempted, "a preemption")
        await rest()

    async with crowd.present():
        ends_at = time.monotonic() + plan.faults_s
        for number, fault in enumerate(cycle(FAULTS)):
            if number >= len(KILLS) and time.monotonic() >= ends_at:
                break
            report.blows += await inflict(fault, deployment, crowd)
        await until(lambda: all(crowd.seen[sight] for sight in SIGHTS), "every kind of client to have its effect")
    await rest()


@asynccontextmanager
async def _abused(deployment: Deployment, report: Report) -> AsyncIterator[None]:
    """Every abuser is at work inside, scaled down to the soak's small model."""
    targets = {
        name: Target(deployment.http_url, deployment.grpc_address, MAX_MODEL_LEN, _ABUSE_SCALE) for name in ABUSERS
    }
    tasks = [asyncio.create_task(ABUSERS[name](target)) for name, target in targets.items()]
    try:
        yield
        await until(lambda: all(target.outcomes for target in targets.values()), "every abuser to act")
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    report.problems.update(f"an abuser failed: {task.exception()!r}" for task in tasks if not task.cancelled())
    report.problems.update(f"{name} got a server error" for name, it in targets.items() if it.outcomes["500"])


def _problems_in_log(log: str, blows: list[Blow]) -> Counter[str]:
    problems = Counter[str]()
    if (start := log.find("Traceback")) >= 0:
        problems[f"a service logged a traceback:\n{log[start : start + 3000]}"] = log.count("Traceback")
    if log.count("; restarting ") != sum(blow.num_restarts for blow in blows):
        restarts = "\n".join(line for line in log.splitlines() if "; restarting " in line)
        problems[f"the restarts are not those of the faults:\n{restarts}"] = 1
    return problems
