"""How a worker takes part in a fleet. Nothing here changes what its engine computes."""

from dataclasses import dataclass, field

from farspan.common.errors import StartupError


@dataclass(frozen=True, slots=True)
class ServingConfig:
    redis_url: str | None = field(default=None, repr=False)  # it may hold a password
    advertise_address: str | None = None
    step_timeout_s: float = 60.0  # steps are planned to take 2 s at most, but one may have to compile a kernel
    shutdown_timeout_s: float = 30.0

    def __post_init__(self) -> None:
        if not self.step_timeout_s > 0:
            raise StartupError(f"--step-timeout must be above 0, not {self.step_timeout_s}")
        if not self.shutdown_timeout_s >= 0:
            raise StartupError(f"--shutdown-timeout must be at least 0, not {self.shutdown_timeout_s}")
