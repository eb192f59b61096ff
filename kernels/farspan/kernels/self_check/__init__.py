"""The self-check: it proves the CPU kernels on the processor at hand, which may be of a kind they never ran on.

Each op runs at a model's shapes on seeded random data. It is compared with the reference back end, and a row's result
alone with that in a batch. A shape that passes leaves a mark in the kernels' cache, under the same key as their code.
"""

from farspan.kernels.self_check.comparison import Finding
from farspan.kernels.self_check.verdicts import SelfCheck

__all__ = ["Finding", "SelfCheck"]
