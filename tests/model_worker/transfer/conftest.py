import pytest

from tests.support.checkpoints import CONFIGS, write_config
from tests.support.peers import start_fleet
from tests.support.tiers import tiered_engine


@pytest.fixture(scope="module", autouse=True)
def over_tcp():
    """As between machines. Through shared memory, a read would need nothing of its peer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_TLS", "tcp")
        patch.setenv("UCX_NET_DEVICES", "lo")
        yield


@pytest.fixture(scope="session")
def m3(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("m3"), CONFIGS["m3_short"])


@pytest.fixture
async def fleet():
    async with start_fleet() as fleet:
        yield fleet


@pytest.fixture
def start(fleet, m3):
    """Starts a worker in this process. Its steps have two blocks."""

    async def start(folder=m3, new_engine=tiered_engine, serving=(), **settings):
        settings = {"kv_transport": "nixl", "max_num_batched_tokens": 256, "enforce_eager": True} | settings
        return await fleet.serve(new_engine(folder, **settings), folder, **dict(serving))

    return start
