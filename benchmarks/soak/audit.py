"""What the services hold when the clients have gone."""

from collections import Counter
from contextlib import suppress

from benchmarks.soak.deployment import SERVICES, WORKERS, Deployment, SoakError, until

Censuses = dict[str, Counter[str]]  # by service

# The classes whose objects live as long as a request. The preprocessor's requests live in their tasks.
_PER_REQUEST = {
    "gateway": ("Job", "Generation", "Choice"),
    "preprocessor": (),
    "parser": ("OutputStream",),
    **dict.fromkeys(WORKERS, ("_Ticket", "Sequence", "SamplingState")),
}
_SPARE_FILES = 8  # such as connections to Redis, which are opened as they are needed
_SETTLING_S = 60.0


async def take_censuses(deployment: Deployment) -> Censuses:
    return {name: await deployment.census(name) for name in SERVICES}


class Audit:
    """`idle` are the censuses of the services before any crowd."""

    def __init__(self, deployment: Deployment, idle: Censuses) -> None:
        self._deployment = deployment
        self._idle = idle

    async def prove_sight(self) -> None:
        """Call it under load. A class that was renamed would otherwise count as one with no objects left."""
        for name, census in self._idle.items():
            if not any(kind.startswith("task ") for kind in census):
                raise SoakError(f"the census of {name} shows none of its tasks")
        unseen = {(name, kind) for name, kinds in _PER_REQUEST.items() for kind in kinds}

        async def has_seen_all() -> bool:
            for name in {name for name, _ in unseen}:
                unseen.difference_update((name, kind) for kind in await self._deployment.census(name))
            return not unseen

        try:
            await until(has_seen_all, "the objects of open requests to show in a census")
        except SoakError as error:
            raise SoakError(f"{error}: {sorted(unseen)}") from None

    async def at_rest(self) -> tuple[Censuses, list[str]]:
        """The censuses once the last cancellations have been passed on, and whatever is still held."""
        censuses: Censuses = {}
        held: list[str] = []

        async def is_clean() -> bool:
            censuses.update(await take_censuses(self._deployment))
            held[:] = await self._held_blocks() + self._held_objects(censuses)
            return not held

        with suppress(SoakError):
            await until(is_clean, "the services to come to rest", _SETTLING_S)
        return censuses, held

    async def _held_blocks(self) -> list[str]:
        held = []
        for name in WORKERS:
            stats = await self._deployment.worker_stats(name)
            num_requests, num_blocks = stats.num_running + stats.num_waiting, stats.num_blocks - stats.num_free_blocks
            if num_requests or num_blocks:
                held.append(f"{name} holds {num_requests} requests and {num_blocks} blocks at rest")
        return held

    def _held_objects(self, censuses: Censuses) -> list[str]:
        held = []
        for name, census in censuses.items():
            idle = self._idle[name]
            limits = dict.fromkeys(_PER_REQUEST[name], 0) | {"files": idle["files"] + _SPARE_FILES}
            limits |= {kind: idle[kind] for kind in census if kind.startswith("task ")}
            held += [
                f"{name} holds {census[kind]} of {kind} at rest, and should have {limit}"
                for kind, limit in limits.items()
                if census[kind] > limit
            ]
        return held
