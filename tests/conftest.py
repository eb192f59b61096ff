import importlib.util

import pytest
import torch

from tests.support import interpreter, programs
from tests.support.redis_server import redis_server  # noqa: F401  # a fixture

HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None

if HAS_TRITON and not HAS_GPU:
    interpreter.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("triton") and not HAS_TRITON:
            item.add_marker(pytest.mark.skip(reason="Triton is for Linux only"))


def pytest_terminal_summary(terminalreporter):
    programs.report_skipped(terminalreporter)


@pytest.fixture
def triton_device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
