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


@dataclass(slots=True)
class TransferStats:
    """The fields of the `TransferStats` message in worker.proto."""

    num_pulls: int = 0
    num_failed_pulls: int = 0
    num_pulled_blocks: int = 0
    pulled_bytes: int = 0
    pull_s: float = 0.0
    num_sent_blocks: int = 0
    num_leases: int = 0
    num_expired_leases: int = 0
