"""Rewrites the KV blocks that release a2d7739 stored with several ranks and an EAGLE3 draft.

There, the leader's files held all of the draft's KV heads, at the end of their first section. Now each rank's hold its
own heads.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from farspan.kv_store.tiers.block_file import BlockFormat
from farspan.kv_store.tiers.disk import DiskTier
from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.distributed.group import Ranks
from farspan.model_worker.host.progress import progress
from farspan.model_worker.speculation.eagle3.model import Eagle3Model


def migrate_whole_draft(
    config: WorkerConfig,
    ranks: Ranks,
    draft: Eagle3Model,
    sections: list[list[Tensor]],
    format_of: Callable[[list[list[Tensor]]], BlockFormat],
) -> None:
    """Replace each old file by a new one of the same age. Every rank must call it, with its `sections` of today."""
    (*model_tensors, keys, values), leads = sections[0], ranks.placement.leads
    heads = draft.shard.split_kv_heads(draft.spec.attention.num_kv_heads)
    whole = [it.new_empty(1, heads.whole, *it.shape[2:]) for it in (keys, values)]
    old_sections = [[*model_tensors, *(whole if leads else ())], *sections[1:]]
    folder = Path(config.kv_offload_dir or "")
    old, new = (DiskTier(folder, config.disk_tier_bytes, format_of(it)) for it in (old_sections, sections))
    names = ranks.exchange([path.name for path in old.files()] if leads else [])[0]

    draft_bytes = keys.new_empty(2, heads.whole, keys[0, 0].nbytes, dtype=torch.uint8)  # keys, then values
    block, start = np.zeros(old.form.block_bytes, np.uint8), sum(it[0].nbytes for it in model_tensors)
    end = start + draft_bytes.nbytes * leads
    with progress("Rewriting the stored KV blocks for a sharded draft", len(names), leads and bool(names)) as advance:
        for block_hash in map(bytes.fromhex, names):
            is_read = old.read(block_hash, block, len(sections))
            if leads:
                draft_bytes.view(-1).copy_(torch.from_numpy(block[start:end] * is_read))
            ranks.collectives.broadcast(draft_bytes)
            if is_read:
                own = draft_bytes[:, heads.own.start : heads.own.stop].flatten().cpu().numpy()
                with suppress(FileNotFoundError):  # another worker may be doing the same
                    status = os.stat(old.path(block_hash))
                    os.unlink(old.path(block_hash))  # first, since the folder may be full
                    new.write(block_hash, np.concatenate([block[:start], own, block[end:]]))
                    os.utime(new.path(block_hash), ns=(status.st_atime_ns, status.st_mtime_ns))
            advance(1)
