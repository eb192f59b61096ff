"""A grammar as a request carries it. `Grammar` in worker.proto documents the fields."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    max_tokens: int
    opener: bytes  # empty if the prompt has opened the reasoning
    closer: bytes
    enders: tuple[bytes, ...] = ()


@dataclass(frozen=True, slots=True)
class GrammarSource:
    """Sources that compare equal compile to the same grammar."""

    lark: str = ""
    user_lark: str = ""
    format_json: str = ""
    marker_ids: frozenset[int] = frozenset()
    param: str = "grammar"
    thinking_budget: ThinkingBudget | None = field(default=None, compare=False)
