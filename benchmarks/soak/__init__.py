"""The parts of `benchmarks.soak`, which the tests also run."""
