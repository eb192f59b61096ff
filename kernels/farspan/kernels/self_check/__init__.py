"""The self-check: it tests the CPU kernels on this processor, which may be of a kind they never ran on.

Each op runs at a model's shapes on seeded random data. It is compared with the reference back end, and a row's result
alone with that in a batch. A shape that passes leaves a marker file in the kernels' cache, keyed like their code.
"""

from farspan.kernels.self_check.comparison import Finding
from farspan.kernels.self_check.runner import SelfCheck

__all__ = ["Finding", "SelfCheck"]
