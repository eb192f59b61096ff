"""What the Triton sampling kernels know of a row: its settings, its scratch values and its tokens' masses."""

import triton
import triton.language as tl

from farspan.kernels.interface import sampling_settings as settings

TEMPERATURE = tl.constexpr(settings.TEMPERATURE)
TOP_K = tl.constexpr(settings.TOP_K)
TOP_P = tl.constexpr(settings.TOP_P)
LOG_MIN_P = tl.constexpr(settings.LOG_MIN_P)
KEY = tl.constexpr(settings.KEY)
NUM_LOGPROBS = tl.constexpr(settings.NUM_LOGPROBS)
HISTORY_SLOT = tl.constexpr(settings.HISTORY_SLOT)
REPETITION = tl.constexpr(settings.REPETITION)
PRESENCE = tl.constexpr(settings.PRESENCE)
FREQUENCY = tl.constexpr(settings.FREQUENCY)
NUM_COLUMNS = tl.constexpr(settings.NUM_COLUMNS)

# Columns of `marks`, float32 logits.
PEAK = tl.constexpr(0)
LOW = tl.constexpr(1)  # the bracket, both ends included, that probably holds the cut
HIGH = tl.constexpr(2)
CUT = tl.constexpr(3)  # NaN in a failed row, so that nothing is kept
NUM_MARKS = tl.constexpr(4)

# Columns of `tallies`, int64.
TOTAL_MASS = tl.constexpr(0)
MASS_ABOVE = tl.constexpr(1)  # of the tokens above the bracket
COUNT_ABOVE = tl.constexpr(2)
COUNT_INSIDE = tl.constexpr(3)
LAST_TIE = tl.constexpr(4)  # the highest id kept among the tokens at the cut
NUM_TALLIES = tl.constexpr(8)

INF = tl.constexpr(float("inf"))
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)


@triton.jit
def read_filters(
    table: tl.tensor, row: tl.tensor, vocab_size: tl.tensor, LOGPROBS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Temperature, top-k (0 if off) and top-p. A temperature of 0 means that there is nothing to search for.

    With `LOGPROBS`, the filters that find the row's top logprobs.
    """
    entry = table + row * NUM_COLUMNS
    if LOGPROBS:
        wanted = tl.load(entry + NUM_LOGPROBS).to(tl.int32)
        temperature = (wanted >= 0).to(tl.float32).to(tl.float64)
        top_k = tl.maximum(wanted, 1)
        top_p = tl.full((), 1.0, tl.float64)
    else:
        temperature = tl.load(entry + TEMPERATURE)
        top_k = tl.load(entry + TOP_K).to(tl.int32)
        top_k = tl.where(top_k < vocab_size, top_k, 0)
        top_p = tl.load(entry + TOP_P)
    return temperature, top_k, top_p


@triton.jit
def exponent_scale(temperature: tl.tensor) -> tl.tensor:
    """log2(e) / temperature, rounded once."""
    return (1.4426950408889634 / temperature).to(tl.float32)


@triton.jit
def relative_probability(x: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.exp2((x - peak) * scale)


@triton.jit
def mass_of(x: tl.tensor, peak: tl.tensor, scale: tl.tensor, MASS_BITS: tl.constexpr) -> tl.tensor:
    return (relative_probability(x, peak, scale) * (2.0**MASS_BITS)).to(tl.int64)


@triton.jit
def not_a_number() -> tl.tensor:
    return tl.full((), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def load_logits(row_logits: tl.tensor, token_ids: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Entries that are not `valid` are NaN, which is neither above, at nor below any logit."""
    return tl.where(valid, tl.load(row_logits + token_ids, valid).to(tl.float32), not_a_number())


@triton.jit
def is_kept(x: tl.tensor, token_ids: tl.tensor, cut: tl.tensor, last_tie: tl.tensor) -> tl.tensor:
    return (x > cut) | ((x == cut) & (token_ids <= last_tie))
