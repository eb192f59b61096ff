"""Runs an engine on a thread of its own, so that an event loop can serve while a step computes."""

import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import count

from farspan.kv_store.tiers.stats import TierStats, TransferStats
from farspan.model_worker.engine.core import Engine
from farspan.model_worker.engine.request import Output, Request
from farspan.model_worker.host.memory import release_free_heap

_IDLE_BEFORE_TRIM_S = 1.0


@dataclass(frozen=True, slots=True)
class Cancel:
    request_id: Hashable


@dataclass(frozen=True, slots=True)
class Refusal:
    request_id: Hashable
    reason: str


@dataclass(frozen=True, slots=True)
class Load:
    num_running: int
    num_waiting: int
    num_blocks: int
    num_free_blocks: int
    num_preemptions: int
    num_drafts: int
    num_draft_tokens: int
    num_accepted_tokens: int
    tiers: TierStats | None
    transfers: TransferStats | None


class EngineThread:
    """The thread that steps an engine and runs the callbacks. Commands apply between steps, in the order sent."""

    def __init__(
        self,
        engine: Engine,
        deliver: Callable[[Sequence[Output | Refusal]], object],
        on_block_changes: Callable[[dict[bytes, int]], object],
        on_exit: Callable[[], None],
    ) -> None:
        self._engine = engine
        self._deliver = deliver
        self._on_block_changes = on_block_changes
        self._on_exit = on_exit
        self._commands: queue.SimpleQueue[list[Request | Cancel] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)  # it may be stuck for good
        self._error: BaseException | None = None
        self.load = self._measure_load()
        self.current_step: int | None = None  # its number, or None while the engine is idle

    def start(self) -> None:
        self._thread.start()

    def send(self, commands: list[Request | Cancel]) -> None:
        """With none, this only makes the engine step."""
        self._commands.put(commands)
        self._engine.scheduler.connector.wake()

    def stop(self, timeout_s: float) -> None:
        """Wait for the current step to end. Raises what killed the engine, if anything did."""
        self._commands.put(None)
        self._thread.join(timeout_s)
        if self._thread.is_alive():
            raise TimeoutError("the engine is stuck in a step")
        if self._error is not None:
            raise self._error

    def _run(self) -> None:
        try:
            for number in count():
                if not self._step(number):
                    break
        except BaseException as error:
            self._error = error
        finally:
            self._on_exit()

    def _step(self, number: int) -> bool:
        """False if told to stop. A call of its own, so that an idle engine keeps no prompt or pixels of the last."""
        if (commands := self._next_commands()) is None:
            return False
        self.current_step = number
        if refusals := [refusal for command in commands for refusal in self._apply(command)]:
            self._deliver(refusals)
        outputs = self._engine.step()
        self.load = self._measure_load()
        if changes := self._engine.scheduler.cache.pool.take_changes():
            self._on_block_changes(changes)
        if outputs:
            self._deliver(outputs)
        self.current_step = None
        return True

    def _next_commands(self) -> list[Request | Cancel] | None:
        """All that have been sent, waiting for one if the engine is idle. None means stop."""
        batches = [] if self._engine.has_work else [self._wait()]
        while not self._commands.empty():
            batches.append(self._commands.get())
        return None if None in batches else [command for batch in batches for command in batch or ()]

    def _wait(self) -> list[Request | Cancel] | None:
        try:
            return self._commands.get(timeout=_IDLE_BEFORE_TRIM_S)
        except queue.Empty:
            release_free_heap()
            return self._commands.get()

    def _apply(self, command: Request | Cancel) -> list[Refusal]:
        if isinstance(command, Cancel):
            self._engine.cancel(command.request_id)
            return []
        try:
            self._engine.add(command)
        except ValueError as error:
            return [Refusal(it.id, str(error)) for it in (command, *command.forks)]
        return []

    def _measure_load(self) -> Load:
        scheduler, pool = self._engine.scheduler, self._engine.scheduler.cache.fullest_pool
        speculation = self._engine.speculation_counts
        return Load(
            len(scheduler.running),
            self._engine.num_waiting,
            pool.num_pages,
            pool.num_free,
            scheduler.num_preemptions,
            speculation.num_drafts,
            speculation.num_draft_tokens,
            speculation.num_accepted_tokens,
            scheduler.connector.stats(),
            scheduler.connector.transfer_stats(),
        )
