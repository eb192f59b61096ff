"""The CPU's counterpart of CUDA graphs: small steps that only decode or check drafts replay their kernel calls."""

import threading

import torch
from torch import Tensor

from farspan.kernels.cpu.runtime.replay import recording
from farspan.kernels.specs import PAGE_SIZE, AttentionBatch, LayerCache, TokenPlacement
from farspan.model_worker.models.decoder import Decoder, ForwardBatch, Hidden
from farspan.model_worker.runner.block_tables import BlockTables
from farspan.model_worker.runner.input_batch import DeviceStep, StepInputs


class DecodeTapes:
    """One recording for each shape, made when it first comes. Every op of the decoder's layers must be a CPU kernel."""

    max_num_tokens = 8  # a larger step hides the Python, and a recording keeps all of its step's activations

    def __init__(self, decoder: Decoder, caches: list[LayerCache], tables: BlockTables) -> None:
        self._decoder = decoder
        self._caches = caches
        self._tables = tables
        self._recordings: dict[tuple[int, int], _Recording] = {}

    def run(self, step: DeviceStep, inputs: StepInputs[Tensor]) -> Hidden:
        decoder, batch = self._decoder, self._tables.batch(step, inputs)
        shape = len(batch.token_ids), len(batch.attention.seq_lens)
        known = self._recordings.get(shape)
        if known is None or known.tape.thread is not threading.current_thread():
            self._recordings[shape] = known = _Recording(decoder, self._caches, batch, self._tables.pages.shape[1])
        else:
            known.load(decoder, batch)
            known.tape.replay()
        return known.hidden


class _Recording:
    def __init__(self, decoder: Decoder, caches: list[LayerCache], batch: ForwardBatch, table_width: int) -> None:
        tokens, spec, first = len(batch.token_ids), decoder.spec, batch.attention
        tables = first.block_tables.new_zeros((len(first.seq_lens), table_width))
        self._residual = torch.empty(tokens, spec.hidden_size)
        self._placement = TokenPlacement(batch.slots.clone(), torch.empty(tokens, spec.rope.rotary_dim))
        self._attention = AttentionBatch(
            first.query_starts.clone(), first.seq_lens.clone(), tables, tokens, table_width * PAGE_SIZE
        )
        self.load(decoder, batch)
        with recording() as self.tape:
            self.hidden = decoder.run_layers(
                self._residual, self._placement, self._attention, caches, copy=self.tape.copy
            )

    def load(self, decoder: Decoder, batch: ForwardBatch) -> None:
        self._residual.copy_(decoder.embed(batch.token_ids))
        self._placement.slots.copy_(batch.slots)
        self._placement.cos_sin.copy_(decoder.rotary.cos_sin(batch.positions))
        self._attention.query_starts.copy_(batch.attention.query_starts)
        self._attention.seq_lens.copy_(batch.attention.seq_lens)
        self._attention.block_tables[:, : batch.attention.block_tables.shape[1]] = batch.attention.block_tables
