"""The sampling kernels in plain torch, a row at a time, in float64."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from farspan.kernels.interface import sampling_settings as columns
from farspan.kernels.interface.sampling_settings import LOWEST_LOGPROB, MIX_FIRST, MIX_SECOND, Settings, mass_bits


def keep_mask(logits: Tensor, settings: Settings) -> Tensor:
    rows = zip(logits.double(), settings.table.tolist(), strict=True)
    return torch.stack([_kept(x, row) if _has_distribution(x) else torch.zeros_like(x).bool() for x, row in rows])


def draw(logits: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    token_ids = logits.new_zeros(len(logits), dtype=torch.int64)
    failed = logits.new_zeros(len(logits), dtype=torch.bool)
    for index, (x, row) in enumerate(zip(logits.double(), settings.table.tolist(), strict=True)):
        if not _has_distribution(x):
            failed[index] = True
        elif row[columns.TEMPERATURE] == 0:
            token_ids[index] = x.argmax()
        else:
            uniform = _uniform(torch.arange(len(x), device=x.device), int(row[columns.KEY]), int(row[columns.KEY + 1]))
            scores = (x - x.max()) / row[columns.TEMPERATURE] - torch.log(-torch.log1p(-uniform))
            token_ids[index] = scores.where(_kept(x, row), -math.inf).argmax()
    return token_ids, failed


def logprobs(logits: Tensor, settings: Settings, token_ids: Tensor, width: int) -> tuple[Tensor, Tensor, Tensor]:
    sampled = logits.new_zeros(len(logits))
    top_ids = logits.new_zeros((len(logits), width), dtype=torch.int32)
    top = logits.new_zeros((len(logits), width))
    for index, x in enumerate(logits.double()):
        count = int(settings.table[index, columns.NUM_LOGPROBS])
        if count < 0 or not _has_distribution(x):
            continue
        log_total = math.log(int(_masses(x, 1.0).sum()) / 2 ** mass_bits(len(x)))
        values = (x - x.max() - log_total).clamp(min=LOWEST_LOGPROB)
        sampled[index] = values[token_ids[index]]
        if count:
            best = _shortest_prefix(x, torch.ones_like(x).long(), count).nonzero()[:, 0]
            best = best[x[best].argsort(descending=True, stable=True)]
            top_ids[index, :count], top[index, :count] = best, values[best]
    return sampled, top_ids, top


def penalize(logits: Tensor, settings: Settings, counts: Tensor) -> Tensor:
    slots = settings.table[:, columns.HISTORY_SLOT].long()
    repetition, presence, frequency = (
        settings.table[:, column, None].float() for column in (columns.REPETITION, columns.PRESENCE, columns.FREQUENCY)
    )
    seen = counts[slots]
    uses = seen >> 1
    penalized = (
        torch.where(logits > 0, logits / repetition, logits * repetition) - frequency * uses - presence * (uses > 0)
    )
    largest = torch.finfo(torch.float32).max
    return torch.where(
        (slots[:, None] > 0) & (seen > 0) & logits.isfinite(), penalized.clamp(-largest, largest), logits
    )


def _has_distribution(x: Tensor) -> bool:
    return bool(x.max().isfinite())


def _kept(x: Tensor, row: Sequence[float]) -> Tensor:
    kept = torch.ones_like(x, dtype=torch.bool)
    if 0 < row[columns.TOP_K] < len(x):
        kept = _shortest_prefix(x, kept.long(), int(row[columns.TOP_K]))
    if row[columns.TOP_P] < 1:
        masses = _masses(x, row[columns.TEMPERATURE]) * kept
        total = int(masses.sum())
        kept = _shortest_prefix(x, masses, min(max(math.ceil(row[columns.TOP_P] * total), 1), total))
    return kept & (x >= x.max() + row[columns.LOG_MIN_P] * row[columns.TEMPERATURE])


def _masses(x: Tensor, temperature: float) -> Tensor:
    return torch.round(torch.exp((x - x.max()) / temperature) * 2 ** mass_bits(len(x))).long()


def _shortest_prefix(x: Tensor, weights: Tensor, target: int) -> Tensor:
    """The fewest tokens, in order of logit and then id, whose integer weights add up to `target`."""
    low, high = x.min(), x.max()
    while low < high:  # both ends are logits of the row, and the cut is between them
        middle = low / 2 + high / 2
        above = x > (middle if middle < high else low)
        if (weights * above).sum() >= target:
            low = x[above].min()
        else:
            high = x[~above].max()
    above, ties = x > low, x == low
    before = (weights * above).sum() + (weights * ties).cumsum(0) - weights
    return above | (ties & (before < target))


def _uniform(token_ids: Tensor, first_key: int, second_key: int) -> Tensor:
    return (_mix(_mix(token_ids ^ first_key) ^ second_key).double() + 0.5) / 2**32


def _mix(x: Tensor) -> Tensor:
    x = (x ^ (x >> 16)) * MIX_FIRST & 0xFFFFFFFF
    x = (x ^ (x >> 15)) * MIX_SECOND & 0xFFFFFFFF
    return x ^ (x >> 16)
