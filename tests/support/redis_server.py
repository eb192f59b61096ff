"""A real `redis-server` of the test's own, on a free loopback port."""

import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.programs import require


class RedisServer:
    def __init__(self, folder, config=""):
        """A `config` that has "sentinel monitor" makes it a Sentinel."""
        import redis  # not at the top: every test loads this module, and `make gpu-check` runs without redis

        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self.process = None
        self._folder = folder
        self._config = Path(folder) / "redis.conf"
        self._config.write_text(config)
        self._mode = ["--sentinel"] if "sentinel monitor" in config else []

    def start(self):
        import redis

        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--dir", self._folder]
        self.process = subprocess.Popen(["redis-server", self._config, *flags, *self._mode], stdout=subprocess.DEVNULL)
        deadline = time.monotonic() + 60
        while True:
            assert self.process.poll() is None and time.monotonic() < deadline, "redis-server did not start"
            try:
                if self.client.info("server")["process_id"] == self.process.pid:
                    return
            except redis.RedisError:
                time.sleep(0.01)

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def running_redis(config=""):
    with tempfile.TemporaryDirectory() as folder:
        server = RedisServer(folder, config)
        try:
            server.start()
            yield server
        finally:
            server.client.close()
            if server.process:
                server.kill()


@pytest.fixture
def redis_server():
    require("redis-server")
    with running_redis() as server:
        yield server
