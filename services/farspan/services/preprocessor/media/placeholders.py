"""Expands a prompt's media placeholders. The text has one for each run, which is repeated after tokenizing."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from farspan.kv_store.block_hash import MediaSpan
from farspan.protos.v1.media_pb2 import MediaItem
from farspan.protos.v1.preprocessor_pb2 import PreparedPrompt
from farspan.rpc.errors import invalid
from farspan.services.preprocessor.media.limits import Kind
from farspan.services.preprocessor.media.parts import MediaPart
from farspan.services.preprocessor.media.processor import Item
from farspan.services.preprocessor.tokenizing.tokenizer import any_of


def split_at_placeholders(prompt: str, parts: Sequence[MediaPart], stand_ins: Mapping[Kind, str]) -> list[str]:
    """The text around the placeholders that the template wrote, which must be one for each of `parts`."""
    pattern = any_of(stand_ins.values())
    written = pattern.findall(prompt)
    if written == [stand_ins[part.kind] for part in parts]:
        return pattern.split(prompt)
    problem = f"the model's chat template wrote {len(written)} placeholders for {len(parts)} images and videos"
    raise invalid(parts[0].param if len(parts) == 1 or not written else "messages", f"cannot be shown: {problem}")


def repeat_placeholders(
    token_ids: NDArray[np.uint32], placeholder_ids: Collection[int], items: Sequence[Item]
) -> tuple[NDArray[np.uint32], list[int]]:
    """The ids with every run at its full length, and where each run starts."""
    places = np.flatnonzero(np.isin(token_ids, list(placeholder_ids)))
    counts = np.ones(len(token_ids), np.intp)
    counts[places] = [item.run_length for item in items for _ in range(item.num_runs)]
    return np.repeat(token_ids, counts), (np.cumsum(counts) - counts)[places].tolist()


def attach_items(prepared: PreparedPrompt, items: Sequence[tuple[MediaPart, Item]], run_starts: Sequence[int]) -> None:
    starts = iter(run_starts)
    for part, item in items:
        prepared.media.add(
            message_index=part.message_index,
            part_index=part.part_index,
            digest=item.digest,
            pixels=item.pixels,
            num_frames=item.num_frames,
            height=item.height,
            width=item.width,
            run_starts=[next(starts) for _ in range(item.num_runs)],
            run_length=item.run_length,
        )


def media_spans(items: Iterable[MediaItem]) -> list[MediaSpan]:
    return [MediaSpan(start, item.run_length, item.digest) for item in items for start in item.run_starts]
