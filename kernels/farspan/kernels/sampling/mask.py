"""The public `keep_mask` function, with the checks of its arguments."""

import math
from functools import cache, lru_cache
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor

from farspan.kernels.backend import load_backend
from farspan.kernels.interface import sampling_settings as columns
from farspan.kernels.interface.sampling import SamplingKernels
from farspan.kernels.interface.sampling_settings import Settings, settings_row
from farspan.kernels.reference import sampling as reference

_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def keep_mask(
    logits: Tensor,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    min_p: float | Tensor | None = None,
) -> Tensor:
    """Which tokens of `logits` [rows, vocabulary] pass the filters: a bool tensor of the same shape.

    Tokens are ordered by probability, then by id. Top-k keeps exactly the first k (0 means off). Top-p then keeps
    the shortest prefix whose fraction of what is left reaches p. Min-p then drops tokens less than `min_p` times as
    likely as the first. At least one token stays, except in a row that has no distribution, because it holds NaN or
    +inf or only -inf: that row keeps none.

    Each option is a number or a tensor [rows]. Checking the values of a tensor on a GPU waits for the GPU.
    """
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        raise TypeError(
            f"logits must be a floating-point tensor, got {getattr(logits, 'dtype', type(logits).__name__)}"
        )
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError(f"logits must be [rows, vocabulary] with at least one token, got {list(logits.shape)}")
    if logits.device.type not in ("cpu", "cuda"):
        return keep_mask(logits.cpu(), top_k, top_p, min_p).to(logits.device)
    settings = filter_settings(logits, top_k, top_p, min_p)
    if logits.shape[0] == 0:
        return torch.empty_like(logits, dtype=torch.bool)
    logits = logits.detach().contiguous()
    if logits.dtype == torch.float64 or logits.shape[1] > columns.MAX_VOCAB_SIZE:  # more than float32 can tell apart
        return reference.keep_mask(logits, settings)
    if logits.dtype not in _KERNEL_DTYPES:
        logits = logits.float()
    with torch.cuda.device_of(logits):
        return _kernels(logits.device).keep_mask(logits, settings)


def filter_settings(logits: Tensor, top_k: object = None, top_p: object = None, min_p: object = None) -> Settings:
    """The checked options of `keep_mask`."""
    rows, vocab_size = logits.shape
    options = (top_k, top_p, min_p)
    if all(option is None or type(option) in (int, float) for option in options):
        return _cached_settings(rows, vocab_size, logits.device, *options)
    return _settings(rows, vocab_size, logits.device, *options)


@lru_cache(maxsize=32, typed=True)
def _cached_settings(rows: int, vocab_size: int, device: torch.device, *options: float | None) -> Settings:
    """Settings for scalar options, cached since on a GPU building and uploading them takes as long as the kernels."""
    settings = _settings(rows, vocab_size, device, *options)
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # later calls may be on another stream
    return settings


def _settings(
    rows: int, vocab_size: int, device: torch.device, top_k: object, top_p: object, min_p: object
) -> Settings:
    table = np.empty((rows, columns.NUM_COLUMNS))
    table[:] = settings_row()
    if top_k is not None:
        table[:, columns.TOP_K] = [min(k, vocab_size) for k in _values("top_k", top_k, rows, whole=True)]
    if top_p is not None:
        table[:, columns.TOP_P] = _values("top_p", top_p, rows)
    if min_p is not None:
        table[:, columns.LOG_MIN_P] = [math.log(p) if p else -math.inf for p in _values("min_p", min_p, rows)]
    return Settings.from_host(table, vocab_size, device)


def _values(name: str, option: object, rows: int, whole: bool = False) -> list[float]:
    """An option's checked values, one or `rows` of them: integers from 0 up if `whole`, or else fractions."""
    if isinstance(option, Tensor):
        if option.shape not in ((), (rows,)):
            raise ValueError(f"{name} must be a number or have one entry per row, [{rows}], got {list(option.shape)}")
        values = option.reshape(-1).tolist()
    else:
        values = [option]
    for value in values[:1]:
        if isinstance(value, bool) or not isinstance(value, Integral if whole else Real):
            raise TypeError(
                f"{name} must be {'an integer' if whole else 'a number'} or a tensor of them, got {value!r}"
            )
    highest = math.inf if whole else 1
    for value in values:
        if not 0 <= value <= highest:
            raise ValueError(f"{name} must be {'at least 0' if whole else 'between 0 and 1'}, got {value}")
    return values


@cache
def _kernels(device: torch.device) -> SamplingKernels:
    return load_backend(device, torch.float32).sampling
