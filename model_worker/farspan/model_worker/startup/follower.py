"""The main loop of a follower rank: load a shard of the model, then repeat the leader's calls."""

import gc
import logging
import signal
import time

import torch

from farspan.common.errors import StartupError, one_line
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.group import Ranks, join
from farspan.model_worker.distributed.rank_info import launched_rank_info
from farspan.model_worker.distributed.rpc import serve_calls
from farspan.model_worker.host.memory import release_free_heap
from farspan.model_worker.rank.worker import RankWorker
from farspan.model_worker.runner.input_batch import DeviceStep
from farspan.model_worker.startup.load_rank import LoadedRank, check_rank, load_rank, rank_backend, startup_errors
from farspan.model_worker.startup.self_check import check_kernels

logger = logging.getLogger(__name__)

_WAIT_FOR_LEADER_S = 2.0


def run_follower(config: WorkerConfig, shutdown_timeout_s: float = 0.0) -> None:
    """Lasts until the leader stops. Raises `StartupError` only before it has a link on which to tell the leader.

    A launcher sends SIGTERM to every rank. A follower then works on for `shutdown_timeout_s`, while the leader drains.
    """
    torch.set_num_threads(1)  # the kernels have threads of their own
    placement = launched_rank_info(config.tensor_parallel_size)
    assert placement is not None
    with startup_errors():
        ops = rank_backend(config, placement)
    ranks = join(placement, ops.platform)
    try:
        with startup_errors():
            checked = check_rank(config, ops, placement)
            check_kernels(ops, checked.parts.shapes(), shown=False)
            loaded = load_rank(checked, ranks)
            del checked  # unmaps the last file
            release_free_heap()
            gc.freeze()  # a full collection here would hold up every rank
            _put_off_sigterm(shutdown_timeout_s)
            follow(config, loaded, ranks)
    except StartupError as error:
        time.sleep(_WAIT_FOR_LEADER_S)  # it has most likely met the same, and ends this process when it has said so
        ranks.links.report_failure(str(error))
    except Exception as error:
        logger.exception("Rank %d failed", placement.rank)
        ranks.links.report_failure(one_line(error))


def _put_off_sigterm(delay_s: float) -> None:
    def handle(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a second one ends us at once
        signal.setitimer(signal.ITIMER_REAL, delay_s)  # and otherwise SIGALRM does

    if delay_s > 0:
        signal.signal(signal.SIGTERM, handle)


def follow(config: WorkerConfig, loaded: LoadedRank, ranks: Ranks) -> None:
    serve_calls(RankWorker(config, loaded.model, loaded.draft, ranks), loaded.model.ops.device, [DeviceStep])
