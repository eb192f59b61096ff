import subprocess
import sys
from pathlib import Path

import pytest

ABSENT = ["aiohttp", "av", "cachetools", "google", "grpc", "jiter", "openai", "opentelemetry", "orjson", "redis"]
ABSENT += ["transformers", "trustme", "xgrammar"]
COLLECT = f"""
import sys
sys.modules.update(dict.fromkeys({ABSENT}))
import pytest
from benchmarks.gpu.check import TESTS
sys.exit(pytest.main(["--collect-only", "-q", *TESTS]))
"""


@pytest.mark.triton
def test_the_check_needs_none_of_the_services_packages():
    run = subprocess.run([sys.executable, "-c", COLLECT], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
