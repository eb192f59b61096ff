"""Hosts of a test's own: network namespaces, joined by a bridge that is in one more.

Every interface is made inside those namespaces, and they have no route out, so the machine's network is not touched.
"""

import ctypes
import os
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.programs import require

INTERFACE = "eth0"
_SWITCH = "switch"

# It waits for its input to close, which happens however the test's process ends.
_CLEANER = """
cat > /dev/null
for name; do
  while pids=$(ip netns pids "$name") && [ -n "$pids" ]; do kill -9 $pids; sleep 0.05; done
  ip netns delete "$name"
done
"""


class Network:
    def __init__(self, hosts):
        prefix = f"farspan-{os.getpid()}-{secrets.token_hex(4)}"
        self.namespaces = {host: f"{prefix}-{host}" for host in (*hosts, _SWITCH)}
        self.addresses = {host: f"192.0.2.{number}" for number, host in enumerate(hosts, start=1)}

    def build(self):
        for name in self.namespaces.values():
            _ip("netns", "add", name)
        self._configure(_SWITCH, "link add name bridge0 type bridge", "link set dev bridge0 up")
        for host, address in self.addresses.items():
            self._configure(
                _SWITCH,
                f"link add name to-{host} type veth peer name {INTERFACE} netns {self.namespaces[host]}",
                f"link set dev to-{host} master bridge0 up",
            )
            ups = (f"link set dev {name} up" for name in ("lo", INTERFACE))
            self._configure(host, f"address add {address}/24 dev {INTERFACE}", *ups)

    def command(self, host, *argv):
        return ["ip", "netns", "exec", self.namespaces[host], *map(str, argv)]

    def threads(self, host):
        """An executor whose threads open their sockets on the host."""

        def enter():
            with open(f"/run/netns/{self.namespaces[host]}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

        return ThreadPoolExecutor(4, initializer=enter)

    @contextmanager
    def partition(self, *hosts):
        """Drop the packets among these hosts. Each still reaches all the others."""
        self._configure(_SWITCH, *(f"link set dev to-{host} type bridge_slave isolated on" for host in hosts))
        yield
        self._configure(_SWITCH, *(f"link set dev to-{host} type bridge_slave isolated off" for host in hosts))

    def unplug(self, host):
        """Drop all of its packets from now on. Nothing is told, and no connection is closed."""
        self._configure(_SWITCH, f"link set dev to-{host} nomaster")

    def is_connected(self, host, peer):
        """Whether the host has a TCP connection that it believes to be open."""
        query = self.command(host, "ss", "-Htn", "state", "established", "dst", self.addresses[peer])
        return bool(subprocess.check_output(query).strip())

    def _configure(self, host, *lines):
        _ip("-netns", self.namespaces[host], "-batch", "-", lines=lines)


def _ip(*words, lines=()):
    subprocess.run(["ip", *words], input="\n".join(lines), capture_output=True, text=True, check=True)


@contextmanager
def private_network(*hosts):
    """Leaving it kills the hosts' processes, and removes the namespaces with their interfaces."""
    require("ip")
    network = Network(hosts)
    argv = ["sh", "-c", _CLEANER, "cleaner", *network.namespaces.values()]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True):
        try:
            network.build()
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs network namespaces: {error.stderr.strip()}")
        yield network
    assert not any(os.path.exists(f"/run/netns/{name}") for name in network.namespaces.values())
