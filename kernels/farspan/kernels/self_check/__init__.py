"""The self-check: it tests a back end's kernels on this processor or GPU, which may be of a kind they never ran on.

Each op runs at a model's shapes on seeded random data. It is compared with the reference back end, and a row's result
alone with that in a batch. A shape that passes leaves a marker file, keyed by the back end's `build_id`.
"""

from farspan.kernels.self_check.comparison import Finding
from farspan.kernels.self_check.runner import SelfCheck

__all__ = ["Finding", "SelfCheck"]
