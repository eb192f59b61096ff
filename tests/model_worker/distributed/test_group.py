"""Joining a group, and the self-check of its collectives. The group is this process alone."""

import os

import pytest
import torch
import torch.distributed as dist

from farspan.common.errors import StartupError
from farspan.kernels.reference.backend import ReferenceOps
from farspan.model_worker.distributed.check import check_collectives
from farspan.model_worker.distributed.group import join
from farspan.model_worker.distributed.rank_info import RankInfo

OPS = ReferenceOps(torch.device("cpu"), torch.float32)


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"NCCL_SOCKET_IFNAME": "ib0"})
    yield join(RankInfo(), OPS.platform, dist.HashStore())
    dist.destroy_process_group()


def test_a_users_network_interface_is_kept(ranks):
    assert (os.environ["NCCL_SOCKET_IFNAME"], os.environ["GLOO_SOCKET_IFNAME"]) == ("ib0", "lo")


@pytest.mark.parametrize(("collective", "named"), [("all_to_all_single", "a small all-reduce"), ("broadcast",) * 2])
def test_a_collective_that_spoils_one_value_is_named(ranks, monkeypatch, collective, named):
    check_collectives(ranks, OPS)
    sound = getattr(dist, collective)

    def spoiling(result, *rest, **options):
        sound(result, *rest, **options)
        result.view(-1)[-1].add_(1)

    monkeypatch.setattr(dist, collective, spoiling)
    with pytest.raises(StartupError, match=f"{named} over gloo gave rank 0 a wrong result"):
        check_collectives(ranks, OPS)
