"""The value of --allowed-media-domains."""

from collections.abc import Iterable

from yarl import URL


class AllowedHosts:
    def __init__(self, entries: Iterable[str] = ()) -> None:
        """Each entry is HOST or HOST:PORT. Raises ValueError for anything else."""
        self._hosts = {_host_and_port(entry) for entry in entries}

    def allows(self, url: URL) -> bool:
        """Whether the URL's host is listed. Listing a domain does not list its subdomains."""
        return not self._hosts.isdisjoint({(url.raw_host, None), (url.raw_host, url.port)})


def _host_and_port(entry: str) -> tuple[str, int | None]:
    problem = f"{entry!r} is not HOST or HOST:PORT"
    try:
        url = URL(f"http://{entry}")
        host, port = url.raw_host, url.explicit_port
    except ValueError:
        raise ValueError(problem) from None
    if not host or any(char in entry for char in "/@*?#, "):
        raise ValueError(problem)
    return host, port
