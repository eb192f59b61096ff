"""How many connections each of the gateway's ports may have, given its limit on open files."""

import resource
from dataclasses import dataclass
from typing import Self

_MAX_FILES = 65_536
_OWN_FILES = 128  # for the links to other services, Redis and the event loop


@dataclass(frozen=True, slots=True)
class ConnectionLimits:
    http: int
    grpc: int

    @property
    def http_requests(self) -> int:
        """The rest of the connections stay free for health checks and refusals."""
        return self.http * 7 // 8

    @classmethod
    def claim(cls) -> Self:
        """Raise the process's soft limit on open files as far as is useful, and share it out."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        num_files = min(_MAX_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, num_files), hard))
        num_free = max(num_files - _OWN_FILES, num_files // 2)
        return cls(http=num_free * 3 // 4, grpc=num_free // 4)
