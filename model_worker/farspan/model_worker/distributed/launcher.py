"""Starts the followers on this machine, when no launcher such as torchrun has."""

import atexit
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import asdict

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.control import LOOPBACK, end_worker
from farspan.model_worker.distributed.group import TIMEOUT
from farspan.model_worker.distributed.rank_info import RankInfo

_FOLLOWER_MODULE = "farspan.model_worker.startup"
_WAIT_FOR_LINK_S = 1.0


def loopback_store() -> TCPStore:
    """Where ranks on this machine meet. Left to itself, a store listens on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        LOOPBACK, port, is_master=True, timeout=TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def start_followers(config: WorkerConfig, store_port: int) -> None:
    """Start the other ranks. They exit with this process, which holds the other end of their standard input."""
    size, exiting = config.tensor_parallel_size, threading.Event()
    for rank in range(1, size):
        variables = RankInfo(rank, size, rank, size).variables()
        follower = subprocess.Popen(
            [sys.executable, "-P", "-m", _FOLLOWER_MODULE, json.dumps(asdict(config))],
            stdin=subprocess.PIPE,
            env=os.environ | variables | {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(store_port)},
        )
        threading.Thread(target=_watch, args=(rank, follower, exiting), name=f"rank-{rank}-exit", daemon=True).start()
    atexit.register(exiting.set)


def _watch(rank: int, follower: subprocess.Popen[bytes], exiting: threading.Event) -> None:
    """For a follower that ends before it has a link."""
    status = follower.wait()
    time.sleep(_WAIT_FOR_LINK_S)  # one that has a link may have said why
    if status and not exiting.is_set():
        end_worker(f"rank {rank} ended: {f'exit status {status}' if status > 0 else signal.strsignal(-status)}")
