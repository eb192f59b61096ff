"""Where a request's prompt was computed."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Placement:
    """The worker that gave a request its first token. The counts are 0 if routing did not read the prefix index."""

    address: str = ""
    incarnation: str = ""
    has_prefix_caching: bool = True
    num_blocks_elsewhere: int = 0  # the most of the prompt's leading blocks that another worker held
    num_known_blocks: int = 0  # the most that any worker held or had evicted
