"""The sizes of a rehearsal, in which Triton's interpreter stands in for the GPU."""

import os
from typing import TypeVar

Value = TypeVar("Value")

REHEARSAL_VARIABLE = "GPU_CHECK_REHEARSAL"


def sized(on_a_card: Value, in_a_rehearsal: Value) -> Value:
    return in_a_rehearsal if REHEARSAL_VARIABLE in os.environ else on_a_card
