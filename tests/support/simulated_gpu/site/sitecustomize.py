"""Python runs this at start-up in every process that has this folder on its PYTHONPATH."""

import os

from benchmarks.gpu.sizes import REHEARSAL_VARIABLE
from tests.support import simulated_gpu

simulated_gpu.enable(interprets=os.environ[REHEARSAL_VARIABLE] == "interpreter")
