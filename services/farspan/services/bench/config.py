"""A run's settings."""

from dataclasses import dataclass, field
from pathlib import Path

from farspan.common.errors import StartupError

_DEFAULT_NUM_PROMPTS = 16
_POSITIVE = (
    "num_prompts",
    "max_concurrency",
    "request_rate",
    "random_input_len",
    "random_output_len",
    "max_turns",
    "sharegpt_output_len",
    "max_model_len",
    "max_tokens",
)


@dataclass(frozen=True, slots=True)
class BenchConfig:
    """The settings of a run. Fields are named for the flags of `farspan bench`, whose help explains them."""

    base_url: str
    served_model_name: str | None = None
    api_key: str | None = field(default=None, repr=False)
    ssl_ca_certs: str | None = None
    dataset_name: str = "random"
    dataset_path: Path | None = None
    num_prompts: int | None = None
    max_concurrency: int = 1
    request_rate: float | None = None
    num_warmups: int = 1
    temperature: float = 0.0
    seed: int | None = None

    random_input_len: int = 128
    random_output_len: int = 64

    max_turns: int = 1
    sharegpt_output_len: int | None = None
    max_model_len: int | None = None
    tokenizer: str | None = None

    num_shots: int = 5
    shots_path: Path | None = None
    max_tokens: int = 256
    use_chat_completions: bool = False

    def __post_init__(self) -> None:
        for name in _POSITIVE:
            if (value := getattr(self, name)) is not None and not value > 0:
                raise StartupError(f"--{name.replace('_', '-')} must be above 0, not {value}")
        if self.dataset_name == "random" and self.dataset_path:
            raise StartupError("--dataset-path needs --dataset-name sharegpt or gsm8k")

    @property
    def sample_size(self) -> int:
        """The number of prompts, for the workloads that do not go through a whole file."""
        return self.num_prompts or _DEFAULT_NUM_PROMPTS

    def required_path(self) -> Path:
        if self.dataset_path is None:
            raise StartupError(f"--dataset-name {self.dataset_name} needs --dataset-path, a JSON or JSON Lines file")
        return self.dataset_path.expanduser()
