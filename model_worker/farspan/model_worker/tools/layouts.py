"""The memory of a model in each parallel layout, and the choice of a layout for some number of GPUs."""

from collections.abc import Iterable
from dataclasses import dataclass

from farspan.common.errors import StartupError
from farspan.kernels.specs import PAGE_SIZE
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.startup.memory import Footprint


@dataclass(frozen=True, slots=True)
class LayoutPlan:
    """For the leading rank, which holds the most."""

    footprint: Footprint
    available_bytes: int  # for weights and cache
    cache_bytes: int
    config: WorkerConfig

    @property
    def sizes(self) -> tuple[int, int]:
        return self.config.tensor_parallel_size, self.config.decode_context_parallel_size

    @property
    def flags(self) -> str:
        ranks, split = self.sizes
        return f"--tensor-parallel-size {ranks}" + (f" --decode-context-parallel-size {split}" if split > 1 else "")

    @property
    def cached_tokens(self) -> int:
        return self.footprint.num_pages(self.config, self.cache_bytes) * PAGE_SIZE

    @property
    def longest_context(self) -> int:
        return min(self.cached_tokens, self.footprint.max_positions)

    def refusal(self) -> str | None:
        """Start-up's message, if the layout does not fit."""
        try:
            self.footprint.check_fits(self.config, self.available_bytes, "each rank")
            self.footprint.capacity(self.config, self.cache_bytes)
        except StartupError as error:
            return str(error)
        return None


@dataclass(frozen=True, slots=True)
class Deployment:
    """Workers of one layout."""

    layout: LayoutPlan
    num_workers: int

    @property
    def cached_tokens(self) -> int:
        return self.num_workers * self.layout.cached_tokens


def recommend(layouts: Iterable[LayoutPlan], num_gpus: int) -> Deployment | None:
    """The smallest workers that together cache more than half as many tokens as those of the best layout.

    Larger workers hold fewer copies of the weights, and so cache more, but their ranks exchange more in every step.
    """
    fitting = [Deployment(it, num_gpus // it.sizes[0]) for it in layouts if it.sizes[0] <= num_gpus]
    most = max((it.cached_tokens for it in fitting), default=0)
    return min((it for it in fitting if 2 * it.cached_tokens > most), key=lambda it: it.layout.sizes, default=None)
