"""Sends a workload's requests and times the replies."""

import asyncio
import random
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from time import perf_counter

import uvloop

from farspan.common.errors import StartupError
from farspan.services.bench.config import BenchConfig
from farspan.services.bench.gsm8k import Gsm8k
from farspan.services.bench.results import BenchResult, RequestResult, summarize
from farspan.services.bench.sharegpt import ShareGpt
from farspan.services.bench.targets import BenchError, open_target
from farspan.services.bench.workload import RandomIds, Request, Workload

OnProgress = Callable[[int, int], None]  # the requests that have ended, and all of them

_WORKLOADS: dict[str, Callable[[BenchConfig], Workload]] = {"random": RandomIds, "sharegpt": ShareGpt, "gsm8k": Gsm8k}


def run_benchmark(config: BenchConfig, on_progress: OnProgress = lambda done, total: None) -> BenchResult:
    """Run the load to its end. A request that fails is in the result's `errors`.

    Raises StartupError for a bad file, and BenchError if the server is not there or refuses the warm-up.
    """
    if config.dataset_name not in _WORKLOADS:
        raise StartupError(f"--dataset-name must be one of {', '.join(_WORKLOADS)}, not {config.dataset_name!r}")
    return uvloop.run(_run(config, _WORKLOADS[config.dataset_name](config), on_progress))


async def _run(config: BenchConfig, workload: Workload, on_progress: OnProgress) -> BenchResult:
    async with aclosing(open_target(config.base_url, config.api_key, config.ssl_ca_certs)) as target:
        model = await target.find_model(config.served_model_name)
        plan = await workload.plan(target, model)
        options = {"model": model.name, "temperature": config.temperature}
        if config.seed is not None and config.temperature:
            options["seed"] = config.seed
        for request in plan.warmups:
            await target.send(request.prompt, {**options, **request.options})

        replies: dict[Request, RequestResult] = {}
        errors: list[str] = []
        total = sum(map(len, plan.sessions))
        slots = asyncio.Semaphore(config.max_concurrency)

        async def send_session(session: Sequence[Request]) -> None:
            async with slots:
                for request in session:
                    try:
                        replies[request] = await target.send(request.prompt, {**options, **request.options})
                    except BenchError as error:
                        errors.append(f"{request.source}: {error}" if request.source else str(error))
                    on_progress(len(replies) + len(errors), total)

        on_progress(0, total)
        arrivals, start = random.Random(config.seed), perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for index, session in enumerate(plan.sessions):
                if config.request_rate and index:
                    await asyncio.sleep(arrivals.expovariate(config.request_rate))
                tasks.create_task(send_session(session))
        result = summarize(model.name, list(replies.values()), errors, perf_counter() - start)
        return replace(result, left_out=plan.left_out, score=plan.score(replies) if plan.score else None)
