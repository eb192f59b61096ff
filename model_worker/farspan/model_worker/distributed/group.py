"""Joining the other ranks, and agreeing with them on plain values."""

import atexit
import json
import logging
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch.distributed import PrefixStore, Store, init_process_group, rendezvous  # type: ignore[attr-defined]

from farspan.common.errors import StartupError, one_line
from farspan.kernels.platforms import Platform
from farspan.model_worker.distributed.collectives import Collectives
from farspan.model_worker.distributed.control import JOIN_TIMEOUT_S, Links, connect
from farspan.model_worker.distributed.rank_info import RankInfo

logger = logging.getLogger(__name__)

TIMEOUT = timedelta(seconds=JOIN_TIMEOUT_S)


@dataclass(frozen=True, slots=True)
class Ranks:
    placement: RankInfo
    links: Links
    collectives: Collectives

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON `value`, in rank order. It waits for all of them, however long they take."""
        if not self.placement.leads:
            self.links.send(json.dumps(value).encode())
            return list(json.loads(self.links.receive()[0]))
        message = json.dumps([value, *map(json.loads, self.links.receive())])
        self.links.send(message.encode())
        return list(json.loads(message))


def join(placement: RankInfo, platform: Platform, store: Store | None = None) -> Ranks:
    """Once for each process. Without a `store`, the ranks meet at MASTER_ADDR and MASTER_PORT."""
    if placement.on_one_machine:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
    if placement.leads and store is None:
        logger.info("Waiting for %d ranks to join", placement.size)
    try:
        store = store or next(rendezvous("env://", placement.rank, placement.size, timeout=TIMEOUT))[0]
        # torchrun's store may outlive an attempt, with that attempt's addresses in it.
        store = PrefixStore(f"farspan/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        links = connect(placement, store, os.environ.get("MASTER_ADDR", ""))
        platform.activate()
        init_process_group(
            platform.collectives,
            store=store,
            rank=placement.rank,
            world_size=placement.size,
            timeout=TIMEOUT,
            device_id=platform.device if platform.has_own_memory else None,
        )
    except StartupError:
        raise
    except (RuntimeError, ValueError) as error:
        raise StartupError(f"rank {placement.rank} cannot join the others: {one_line(error)}") from error
    if placement.leads:
        atexit.register(links.say_goodbye)
    return Ranks(placement, links, Collectives(placement))
