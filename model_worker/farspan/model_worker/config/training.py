"""The settings of `farspan train-draft`. This module does not import torch, so that the CLI can."""

import math
from dataclasses import dataclass
from pathlib import Path

from farspan.common.errors import StartupError


@dataclass(frozen=True, slots=True)
class TrainingConfig:
    """The trainer's flags. Each phase ends after its part of the time, or at its own limit."""

    output: Path
    minutes: float = 55.0
    max_replies: int | None = None
    max_epochs: int = 8
    max_tokens: int = 192
    draft_vocab_size: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.minutes < math.inf:
            raise StartupError(f"--minutes must be above 0, not {self.minutes}")
        for name, minimum in {"max_replies": 2, "max_epochs": 1, "max_tokens": 2, "draft_vocab_size": 1}.items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise StartupError(f"--{name.replace('_', '-')} must be at least {minimum}, not {value}")
