"""A group of ranks, as real processes, that runs one case after another.

The group imports once and then forks, which is what makes 8 ranks affordable. A case loads its own model.
"""

import asyncio
import importlib
import json
import math
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from farspan.kernels.platforms import platform_of
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.group import join
from farspan.model_worker.distributed.rank_info import RankInfo
from farspan.model_worker.multimodal.item import MediaItem
from farspan.model_worker.startup.build_engine import start_engine
from farspan.model_worker.startup.follower import follow
from farspan.model_worker.startup.load_rank import check_rank, load_rank, rank_backend
from tests.support.checkpoints import held_weight_bytes
from tests.support.engines import generate_with_logits, random_tokens, seeded
from tests.support.probe import Probe

WITH_IMAGE, SCORED = 41, 150
FLOAT32_TOLERANCE = 1e-4  # on every logit, as a share of the logits' spread

_SETTINGS = {"device": "cpu", "dtype": "float32", "max_num_seqs": 8, "kv_cache_memory_bytes": 1 << 27}


def config_of(folder, **settings):
    return WorkerConfig(str(folder), **_SETTINGS | settings)


def run_case(config, batches, ranks=None, warm_up=False, ops=None):
    """Each batch is a list of prompt lengths. A length's prompt and seed are always the same.

    A prompt of `WITH_IMAGE` tokens shows M3 an image, and one of `SCORED` asks for prompt logprobs.
    """
    engine = start_engine(config, ops, warm_up=warm_up, ranks=ranks)
    engine.scheduler.budget.cost_per_second = math.inf
    results, cached_tokens, draft_logits, sampler = [], [], [], engine.runner.sampler
    sample_draft = sampler.sample_draft
    sampler.sample_draft = lambda logits, *rest: draft_logits.extend(logits.tolist()) or sample_draft(logits, *rest)
    for lengths in batches:
        outputs, logits = generate_with_logits(engine, [_request(length) for length in lengths])
        results.append([_reply(outputs[it], logits[it]) for it in lengths])
        cached_tokens += [outputs[it].num_cached_tokens for it in lengths]
    weight_bytes = [held_weight_bytes([engine.runner.executor.model, engine.runner.executor.draft_model])]
    if ranks is not None:
        ranks.links.send(b"")
        weight_bytes = ranks.exchange(weight_bytes[0])
    identity = engine.info.model_identity
    report = {"batches": results, "cached_tokens": cached_tokens, "weight_bytes": weight_bytes, "identity": identity}
    return report | {"draft_logits": draft_logits, "num_preemptions": engine.scheduler.num_preemptions}


def check_close(result, expected):
    """Of the first batches of two layouts."""
    for reply, expected_reply in zip(result["batches"][0], expected["batches"][0], strict=True):
        logits, expected_logits = torch.tensor(reply["logits"]), torch.tensor(expected_reply["logits"])
        assert (logits - expected_logits).abs().max() < FLOAT32_TOLERANCE * expected_logits.std()
        assert reply["token_ids"] == expected_reply["token_ids"]
    assert result["identity"] != expected["identity"]


def _serve(config, address, ranks):
    """Until a line comes on standard input. `make gpu-check` runs without the service's dependencies."""
    from farspan.model_worker.sampling.grammars.library import GrammarLibrary
    from farspan.model_worker.server.service import serve_engine

    async def serve():
        stop = asyncio.Event()
        asyncio.get_running_loop().add_reader(0, stop.set)
        await serve_engine(engine, GrammarLibrary(config.model, 512), address, stop)

    engine = start_engine(config, warm_up=False, ranks=ranks)
    asyncio.run(serve())
    sys.stdin.readline()
    ranks.links.send(b"")
    ranks.exchange(None)


def _reply(output, logits):
    scores = [it.logprob for it in output.prompt_logprobs]
    reply = {"token_ids": output.token_ids, "logprobs": [it.logprob for it in output.logprobs]}
    return reply | {"logits": logits.tolist(), "prompt_logprobs": scores}


def _request(length):
    scored = {"num_prompt_logprobs": 0} if length == SCORED else {}
    request = seeded(length, random_tokens(length, length), max_tokens=5, **scored)
    if length != WITH_IMAGE:
        return request
    pixels = np.random.default_rng(0).integers(256, size=(1, 56, 84, 3), dtype=np.uint8)
    request.prompt_ids[5:11] = [513] * 6
    return replace(request, media=(MediaItem(b"image", pixels, (5,), 6),))


class Group:
    def __init__(self, process, size, device):
        self._process = process
        self._device = device
        self.size = size

    def run(self, folder, batches, warm_up=False, probe=None, **settings):
        """With `probe`, "count" or "pad", the reply has each rank's `Probe.report` too."""
        config = config_of(folder, device=self._device, tensor_parallel_size=self.size, **settings)
        print(json.dumps([asdict(config), batches, warm_up, probe]), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        assert reply, "the ranks have ended"
        return json.loads(reply)

    @contextmanager
    def serving(self, folder, address, **settings):
        """The ranks as a worker that will soon listen at `address`. Gives its leader's process."""
        config = config_of(folder, device=self._device, tensor_parallel_size=self.size, **settings)
        print(json.dumps([asdict(config), address, False, None]), file=self._process.stdin, flush=True)
        yield self._process
        print(file=self._process.stdin, flush=True)
        assert self._process.stdout.readline(), "the ranks have ended"


@contextmanager
def start_group(size, folder, device="cpu"):
    argv = [sys.executable, "-m", __name__, str(size), str(folder / "store"), device]
    root = Path(__file__).parents[2]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=root) as process:
        try:
            yield Group(process, size, device)
        finally:
            process.kill()  # the followers see their links close


def _main(size, store_path, device):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # gloo prints a greeting
    torch.set_num_threads(1)
    if device == "cpu":
        importlib.import_module("farspan.kernels.cpu.backend")
    rank = next((rank for rank in range(1, size) if os.fork() == 0), 0)
    placement = RankInfo(rank, size, rank, size)
    platform = platform_of(torch.device(device, rank if device == "cuda" else None))
    ranks = join(placement, platform, dist.FileStore(store_path, size))
    while rank > 0:
        _take_part(ranks, *ranks.exchange(None)[0])
    for line in sys.stdin:
        print(json.dumps(_take_part(ranks, *ranks.exchange(json.loads(line))[0])), file=replies, flush=True)


def _take_part(ranks, settings, batches, warm_up, probe):
    """An address in place of `batches` makes the ranks serve there."""
    config, reply = WorkerConfig(**settings), {}
    ops = rank_backend(config, ranks.placement)
    ops = Probe(ops, probe == "pad") if probe else ops
    with ops.counting_exchanges() if probe else nullcontext():
        if ranks.placement.leads and isinstance(batches, str):
            _serve(config, batches, ranks)
        elif ranks.placement.leads:
            reply = run_case(config, batches, ranks, warm_up, ops)
        else:
            loaded = load_rank(check_rank(config, ops, ranks.placement), ranks)
            follow(config, loaded, ranks)
            ranks.exchange(held_weight_bytes([loaded.model, loaded.draft]))
    return reply | {"probes": ranks.exchange(ops.report())} if probe else reply


if __name__ == "__main__":
    _main(int(sys.argv[1]), *sys.argv[2:])
