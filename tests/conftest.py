import fcntl
import importlib.util
import os

import pytest
import torch

from tests.support import interpreter, programs
from tests.support.redis_server import redis_server  # noqa: F401  # a fixture

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

if HAS_TRITON and not HAS_GPU:
    interpreter.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("alone"))  # later, it would wait for a long test to end
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("triton") and not HAS_TRITON:
            item.add_marker(pytest.mark.skip(reason="Triton is for Linux only"))


def pytest_terminal_summary(terminalreporter):
    programs.report_skipped(terminalreporter)


@pytest.fixture(autouse=True)
def keep_scheduling_policy():
    """Servers inherit it, and with real-time priority they starve one another and the other tests."""
    policy = os.sched_getscheduler(0)
    yield
    assert os.sched_getscheduler(0) == policy


@pytest.fixture(autouse=True)
def take_turns(request, tmp_path_factory):
    """Under xdist, a test marked `alone` has the cores to itself. It holds the gate while the others finish."""
    shared = tmp_path_factory.getbasetemp().parent
    if not hasattr(request.config, "workerinput"):
        yield
        return
    with open(shared / "cores.lock", "w") as cores:
        with open(shared / "gate.lock", "w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            fcntl.flock(cores, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        yield
        fcntl.flock(cores, fcntl.LOCK_UN)  # closing would not release it, if the test has forked


@pytest.fixture
def triton_device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
