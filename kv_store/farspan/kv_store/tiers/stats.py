"""The offload tiers' bits, and the statistics that a worker reports about them."""

from dataclasses import dataclass

# Bits beside `block_pool.DEVICE_TIER`.
HOST_TIER = 2
DISK_TIER = 4


@dataclass(frozen=True, slots=True)
class TierStats:
    """The fields of the `TierStats` message in worker.proto."""

    num_host_blocks: int
    num_used_host_blocks: int
    disk_bytes: int
    used_disk_bytes: int
    num_restored_from_host: int
    num_restored_from_disk: int
    num_written_to_disk: int
    num_disk_errors: int
    num_resident_hits: int
    num_resident_misses: int
