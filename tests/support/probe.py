"""A back end that counts what a rank scans and sends in each step, and can pad its steps as CUDA graphs do."""

from contextlib import contextmanager
from unittest.mock import patch

import torch.distributed as dist

from farspan.kernels.interface import GraphCapture


class Probe:
    def __init__(self, ops, pads):
        self._ops, self._pads = ops, pads
        self.steps = [{"sent_bytes": 0}]  # the first stands for start-up
        self.cache_bytes = 0

    def __getattr__(self, name):
        return getattr(self._ops, name)

    def graph_capture(self):
        return GraphCapture(lambda forward: forward, True) if self._pads else None

    def new_cache(self, spec, *counts):
        cache = self._ops.new_cache(spec, *counts)
        if counts != (1,):  # which only checks the geometry
            self.cache_bytes += sum(it.nbytes for it in (cache.keys, cache.values, cache.index_keys) if it is not None)
        return cache

    def embed(self, token_ids, *rest):
        self.steps.append({"tokens": len(token_ids), "sent_bytes": 0, "index_bytes": 0})
        return self._ops.embed(token_ids, *rest)

    def select_blocks(self, *arguments):
        return self._scan(self._ops.select_blocks, *arguments)

    def block_candidates(self, *arguments):
        return self._scan(self._ops.block_candidates, *arguments)

    def _scan(self, op, index_queries, spec, batch, cache):
        num_pages = sum(map(batch.own_blocks, batch.seq_lens.tolist()))
        self.steps[-1]["index_bytes"] += num_pages * cache.index_keys[0].nbytes
        return op(index_queries, spec, batch, cache)

    @contextmanager
    def counting_exchanges(self):
        """On a CPU, all that ranks exchange within the layers goes through this one collective."""
        exchange = dist.all_to_all_single

        def counting(received, sent, **options):
            self.steps[-1]["sent_bytes"] += sent.nbytes
            return exchange(received, sent, **options)

        with patch.object(dist, "all_to_all_single", counting):
            yield

    def report(self):
        return {"steps": self.steps[1:], "cache_bytes": self.cache_bytes}
