"""A parser or a preprocessor that keeps its connections open, and answers nothing."""

import signal
import subprocess
import tempfile

import grpc
import pytest

from farspan.common.supervised import HEARTBEAT_INTERVAL_S
from farspan.services.client import RequestError
from farspan.services.gateway.config import GatewayConfig
from farspan.services.supervisor.child import Child, Service
from farspan.services.supervisor.supervisor import Supervisor
from tests.support.scripted import scripted_stack, until
from tests.support.server import FARSPAN, clean_env


@pytest.mark.parametrize("name", ["parser", "preprocessor"])
@pytest.mark.slow
async def test_its_requests_fail_by_name_and_it_is_used_again_when_it_thaws(folder, name, caplog):
    with (
        tempfile.TemporaryDirectory() as sockets,
        subprocess.Popen([*FARSPAN, name, folder, f"--listen=unix:{sockets}/real"], env=clean_env()) as process,
    ):
        settings = {f"{name}_address": f"unix:{sockets}/real", "worker_timeout_s": 3, "failover_timeout_s": 0.2}
        try:
            async with scripted_stack(folder, **settings) as stack:
                stack.worker.script = [*b"ok"]
                process.send_signal(signal.SIGSTOP)
                with pytest.raises(RequestError, match=name) as caught:
                    await stack.client.generate("q")
                assert caught.value.status == grpc.StatusCode.UNAVAILABLE and "silent for 3 s" in caplog.text
                process.send_signal(signal.SIGCONT)
                await stack.ready()
                assert (await stack.client.generate("q")).choices[0].content == "ok"
        finally:
            process.kill()


async def test_idle_ones_are_not_taken_for_frozen(folder, caplog):
    """By the time that a silent worker is given up, the other two have been idle for longer than the timeout."""
    async with scripted_stack(folder, worker_timeout_s=2) as stack:
        await stack.stop("worker")
        await until(lambda: not stack.gateway.pipeline.workers)
        await stack.start("worker")
        await stack.ready()
        stack.worker.is_silent = True
        await until(lambda: "silent for 2 s" in caplog.text)
        assert "lost the parser" not in caplog.text and "lost the preprocessor" not in caplog.text


@pytest.mark.parametrize("name", ["parser", "preprocessor"])
def test_by_default_the_supervisor_replaces_it_while_its_requests_still_wait(name, tmp_path):
    config, start_up_s = GatewayConfig(), 5
    limit_s = Supervisor(config.shutdown_timeout_s)._silence_limit_s(Child(Service(name, name, []), tmp_path))
    assert limit_s + HEARTBEAT_INTERVAL_S + start_up_s <= config.worker_timeout_s + config.failover_timeout_s
