"""The life of every rank but the leader: load a share of the model, then do as the leader does."""

import gc
import logging
import signal
import time

import torch

from farspan.common.errors import StartupError, one_line
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.group import Ranks, join
from farspan.model_worker.distributed.rank_info import launched_placement
from farspan.model_worker.distributed.rpc import serve_calls
from farspan.model_worker.host import memory as host_memory
from farspan.model_worker.models.decoder import Decoder
from farspan.model_worker.rank.worker import RankOffload
from farspan.model_worker.runner.executor import DeviceExecutor
from farspan.model_worker.startup.load_rank import available_bytes, check_rank, load_rank, rank_backend, startup_errors
from farspan.model_worker.startup.self_check import check_kernels

logger = logging.getLogger(__name__)

_WAIT_FOR_LEADER_S = 2.0


def run_follower(config: WorkerConfig, shutdown_timeout_s: float = 0.0) -> None:
    """Lasts until the leader stops. Raises `StartupError` only before it has a link on which to tell the leader.

    A launcher sends SIGTERM to every rank. A follower then works on for `shutdown_timeout_s`, while the leader drains.
    """
    torch.set_num_threads(1)  # the kernels have threads of their own
    placement = launched_placement(config.tensor_parallel_size)
    assert placement is not None
    with startup_errors():
        ops = rank_backend(config, placement)
    ranks = join(placement, ops.device)
    try:
        with startup_errors():
            checked = check_rank(config, ops, placement)
            check_kernels(ops, checked.share.shapes(), shown=False)
            decoder = load_rank(checked, ranks).decoder
            del checked  # unmaps the last file
            host_memory.release_free_heap()
            gc.freeze()  # a full collection here would hold up every rank
            _put_off_sigterm(shutdown_timeout_s)
            follow(config, decoder, ranks)
    except StartupError as error:
        time.sleep(_WAIT_FOR_LEADER_S)  # it has most likely met the same, and ends this process when it has said so
        ranks.links.report_failure(str(error))
    except Exception as error:
        logger.exception("Rank %d failed", placement.rank)
        ranks.links.report_failure(one_line(error))


def _put_off_sigterm(delay_s: float) -> None:
    if delay_s > 0:
        signal.signal(signal.SIGTERM, lambda *_: signal.setitimer(signal.ITIMER_REAL, delay_s))  # SIGALRM ends us


def follow(config: WorkerConfig, decoder: Decoder, ranks: Ranks) -> None:
    executor: DeviceExecutor
    offload = RankOffload(config, decoder, ranks)

    def open_executor(num_pages: int, max_num_seqs: int, max_model_len: int) -> None:
        nonlocal executor
        executor = DeviceExecutor(offload.decoder, num_pages, max_num_seqs, max_model_len)

    serve_calls(
        ranks,
        decoder.ops.device,
        {
            "open": open_executor,
            "record": lambda max_num_tokens: executor.record(max_num_tokens),
            "run": lambda step: executor.run(step),
            "measure_memory": lambda: ranks.exchange(available_bytes(config, decoder.ops.device)),
            **offload.handlers(lambda: executor.caches),
        },
    )
