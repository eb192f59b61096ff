"""The facts about a GPU that decide tile sizes and grids."""

from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True, slots=True)
class Chip:
    arch: str  # sm_90, gfx942, ...
    num_sms: int  # multiprocessors, or compute units
    shared_memory_bytes: int  # the most that one program may use

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def has_scaled_products(self) -> bool:
        """Whether its matrix instructions take blocks of MXFP8 and MXFP4."""
        return self.arch in ("sm_100", "sm_103", "gfx950")


HOPPER = Chip("sm_90", 132, 227 * 1024)
TARGETS = (
    HOPPER,
    Chip("sm_100", 148, 227 * 1024),
    Chip("sm_103", 160, 227 * 1024),
    Chip("gfx942", 304, 64 * 1024),
    Chip("gfx950", 256, 160 * 1024),
)
"""The chips that every kernel is compiled for: H100 and H200, GB200, B300, MI300 and MI350."""


@cache
def chip_of(device: torch.device) -> Chip:
    """The chip behind `device`. Triton's interpreter, whose tensors are on the CPU, takes Hopper's settings."""
    if device.type != "cuda":
        return HOPPER
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Chip(card.gcnArchName.split(":")[0], card.multi_processor_count, card.shared_memory_per_block)
    shared_memory_bytes = card.shared_memory_per_block_optin  # type: ignore[attr-defined]  # not in torch's stubs
    return Chip(f"sm_{card.major}{card.minor}", card.multi_processor_count, shared_memory_bytes)
