"""The contract between models and back ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import QuantizedMatrix, Weight, WeightFormat
from farspan.kernels.interface.sampling import SamplingKernels
from farspan.kernels.interface.vision import VisionOps
from farspan.kernels.interface.weights import ExpertBiases, PackedExperts, PackedLinear, WeightSizes
from farspan.kernels.platforms import Platform
from farspan.kernels.recurrent import DeltaRuleSpec, DeltaRuleWeights, StateCache
from farspan.kernels.specs import (
    Activation,
    AttentionBatch,
    AttentionSpec,
    HeadNorms,
    LayerCache,
    Routing,
    TokenPlacement,
)

__all__ = ["ExpertBiases", "GraphCapture", "Ops", "PackedExperts", "PackedLinear", "WeightSizes"]


@dataclass(frozen=True, slots=True)
class GraphCapture:
    """A way to turn a function of fixed tensors into one that replays its kernels."""

    capture: Callable[[Callable[[], Any]], Callable[[], Any]]
    replays_torch_ops: bool  # or else only the back end's own, and it refuses any other


class Ops(Protocol):
    """A back end: a device and all of its kernels.

    Every op is batch-invariant: a row's result never depends on the other rows, or on how a sequence is chunked.

    Weights are stored in `dtype` or in any `WeightFormat`, and caches in `cache_dtype`. Activations are in
    `activation_dtype`, and sums are float32. Tensors are contiguous and on `device` unless noted, and may have no rows.
    No op waits for the device.
    """

    @property
    def name(self) -> str:
        """The back end, with its instruction set or chip. It also names the folder of KV blocks on disk."""

    def matmul_method(self, form: WeightFormat) -> str:
        """How weights of this format are multiplied here, for logs."""

    def quantizes_activations(self, form: WeightFormat) -> bool:
        """Whether a product with such weights rounds its other operand to 8 bits."""

    @property
    def build_id(self) -> str:
        """All that decides the kernels' machine code: their source, the compiler and the hardware."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def cache_dtype(self) -> torch.dtype:
        """The KV cache's type: `dtype`, or `FP8`, to which all keys and values are rounded as by `to_fp8`."""

    @property
    def activation_dtype(self) -> torch.dtype: ...

    @property
    def layouts(self) -> WeightSizes:
        """The sizes of packed weights."""

    @property
    def platform(self) -> Platform: ...

    @property
    def vision(self) -> VisionOps: ...

    @property
    def sampling(self) -> SamplingKernels: ...

    def graph_capture(self) -> GraphCapture | None:
        """A way to capture graphs, or None without one. Graphs from one `GraphCapture` may share their memory."""

    def clone(self, tensor: Tensor) -> Tensor:
        """A copy that a graph makes again on each replay."""

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        """`(x + y) * scale`, computed in float32 and rounded to the type of `x`. Unlike torch's, a graph repeats it."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> Tensor:
        """`x * sigmoid(gate)`, for results of one shape."""

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """`cap * tanh(logits / cap)` for float32 logits, which it may overwrite."""

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        """Results of one type, [tokens, any], side by side. Likewise."""

    def quantize(self, weight: Tensor, form: WeightFormat) -> QuantizedMatrix:
        """`weight`, which may be on any device, quantized on this one, with the error of `formats.quantize.quantize`.

        For MXFP8 it gives the same bits too.
        """

    def pack_linear(self, weight: Weight, dtype: torch.dtype | None = None, bias: Tensor | None = None) -> PackedLinear:
        """Copy `weight` [out, in], of any float type and on any device. `bias` is [out] float32, and is not copied.

        `dtype` is float32 or the back end's own, and makes it store exactly that type, as a table for `embed` must.
        Without one it may round the values further, to a form that it multiplies faster.
        A quantized matrix stays packed and keeps its values, and serves `linear` and `embed`.
        """

    def new_experts(
        self,
        count: int,
        hidden_size: int,
        width: int,
        gate_up_format: WeightFormat | None = None,
        down_format: WeightFormat | None = None,
        biases: ExpertBiases | None = None,
    ) -> PackedExperts:
        """Allocate a stack for `set_expert` to fill. `biases` are not copied."""

    def set_expert(self, experts: PackedExperts, index: int, gate: Weight, up: Weight, down: Weight) -> None:
        """Copy in one MLP: `gate` and `up` [width, hidden], `down` [hidden, width], as for `pack_linear`."""

    def new_cache(self, spec: AttentionSpec, num_pages: int, num_index_pages: int | None = None) -> LayerCache:
        """Allocate pages without touching them. Raises `UnsupportedError` for a geometry that cannot run.

        Index keys get `num_index_pages`, by default as many as keys and values.
        """

    def new_state_cache(self, spec: DeltaRuleSpec, num_pages: int, max_drafts: int = 0) -> StateCache:
        """Likewise, for `gated_delta_rule`."""

    def embed(self, token_ids: Tensor, table: PackedLinear, scale: float = 1.0) -> Tensor:
        """Rows `token_ids` (int64) of `table` times `scale`, as float32. Tied models pass their output head."""

    def rms_norm(
        self,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        hidden_states: Tensor | None = None,
        residual_multiplier: float = 1.0,
    ) -> Tensor:
        """Add `hidden_states * residual_multiplier` to `residual` in place, and return its RMSNorm.

        `residual` and `weight` are float32. `hidden_states` may be the ranks' partial results, [ranks, tokens, hidden],
        which gives the same bits as passing their `sum_partials`.
        """

    def normalize(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The RMSNorm of a result, or of the sum of the ranks' partial results. `x` is not changed."""

    def mean_squares(self, x: Tensor, widths: tuple[int, int]) -> Tensor:
        """[tokens, 2] float32: of the first `widths[0]` columns of `x`, and of the next `widths[1]`."""

    def normalize_columns(
        self, x: Tensor, widths: tuple[int, int], mean_squares: Tensor, weight: Tensor, eps: float
    ) -> None:
        """Multiply those two runs of columns by `weight / sqrt(mean_squares + eps)`, in place.

        `weight` is [sum(widths)] float32. `mean_squares` may be the ranks' partial results, which are summed.
        """

    def sum_partials(self, partials: Tensor) -> Tensor:
        """The sum over the first axis, to the bit as `ordered_sum` gives it."""

    def linear(self, x: Tensor, weight: PackedLinear, out_dtype: torch.dtype | None = None) -> Tensor:
        """`x @ weight.T`, plus its bias in float32. `out_dtype` may ask for float32."""

    def mlp(
        self, x: Tensor, weights: PackedExperts, activation: Activation, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        """A stack of one gated MLP, applied to every row. `out_dtype` may ask for float32."""

    def route(
        self, x: Tensor, router: PackedLinear, bias: Tensor | None, routing: Routing, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Expert ids (int32) and weights (float32), each [tokens, top_k + num_shared], best first and shared last.

        `router`, `bias` and `scales` are float32. The router's own bias is part of the logits, while `bias` affects
        only the choice. `scales` [experts] multiply the routed experts' final weights.
        Ids are valid and distinct within a row even if `x` holds NaN.
        """

    def moe(
        self,
        x: Tensor,
        experts: PackedExperts,
        expert_ids: Tensor,
        expert_weights: Tensor,
        activation: Activation,
        out_dtype: torch.dtype | None = None,
        total_experts: int | None = None,
    ) -> Tensor:
        """The weighted sum of each row's experts, added in a fixed order. `out_dtype` may ask for float32.

        A row's ids are distinct. If `experts` is one rank's part of `total_experts`, any id may be `NO_EXPERT`, which
        adds and costs nothing, whatever its weight.
        """

    def rope_and_cache(
        self,
        projected: Tensor,
        spec: AttentionSpec,
        norms: HeadNorms | None,
        placement: TokenPlacement,
        cache: LayerCache,
    ) -> tuple[Tensor, Tensor | None]:
        """Split `projected` by `spec.projection_widths`, norm the heads, rotate all but v, and cache keys and values.

        Returns queries [tokens, heads, head_dim] and a sparse layer's index queries [tokens, index_heads, index_dim].
        """

    def attention(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over every cached token, or those in the window: [tokens, heads * value_dim].

        The block tables' entries before the window of a sequence's first query are never read, and cost nothing.
        `sinks` [heads] float32 each join their head's softmax as one more logit, unscaled and with no value.
        """

    def select_blocks(
        self, index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        """The blocks that each query and KV head attends to: [tokens, index_heads, top_k] int32.

        A block's score is the largest product of the index query with an index key that it may see there. Forced
        blocks come first, then the best scores, ties going to the lowest block. The result is sorted by block
        number and ends in -1 where the sequence has too few. Blocks are valid and distinct even if scores are NaN.
        """

    def sparse_attention(
        self, queries: Tensor, blocks: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        """Causal attention over the `blocks` from `select_blocks`: [tokens, heads * head_dim]."""

    def block_candidates(
        self, index_queries: Tensor, spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache
    ) -> Tensor:
        """The best of the blocks in the batch's tables, as keys in any order: [tokens, index_heads, top_k] int64.

        The tables hold pages of index keys. A row with too few blocks is padded with `NO_CANDIDATE`. From the results
        for every offset, `merge_candidates` makes exactly the selection that `select_blocks` makes on this back end.
        """

    def partial_attention(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        blocks: Tensor | None = None,
    ) -> Tensor:
        """Causal attention over the blocks in the batch's tables alone: [tokens, heads, value_dim + 1] float32.

        A head has its normalized result, then the natural log of the sum of exp(scaled score). If it sees no token,
        these are zeros and -inf. With `blocks` [tokens, kv_heads, top_k], as from `select_blocks`, it attends only to
        those of them that are in the tables. A stride over 1 is refused with a window. `cache` may have been allocated
        and written with a spec that differs in its numbers of query heads.
        """

    def merge_attention(self, partials: Tensor, sinks: Tensor | None = None) -> Tensor:
        """Attention over all blocks, [tokens, heads * value_dim], from each offset's `partial_attention`.

        `partials` is [parts, tokens, heads, value_dim + 1], and is merged in ascending order. A head that saw no token
        in any part gets zeros. `sinks` are as for `attention`.
        """

    def gated_delta_rule(
        self,
        projected: Tensor,
        spec: DeltaRuleSpec,
        weights: DeltaRuleWeights,
        batch: AttentionBatch,
        num_drafts: Tensor,
        cache: StateCache,
    ) -> Tensor:
        """A Gated DeltaNet layer between its projections: [tokens, value heads * value_dim].

        q, k and v go through a causal convolution and SiLU. q and k get unit length, and q is divided by
        sqrt(key_dim). Then for each token and head, S *= exp(-decay_rate * softplus(a + dt_bias)) and
        S += sigmoid(b) * outer(k, v - S.T @ k). The result is the RMSNorm of S.T @ q, times SiLU(z).
        It is one recurrence for prefill and decode, so a result does not depend on where a sequence is cut.

        A sequence starts from the page of the token before its first query, or from zeros at position 0. The state is
        written at the end of each block whose entry is not `NO_PAGE`, and after the last token that is not a draft.
        The last `num_drafts` [sequences] int32 queries are drafts, and lie in that token's block. They get results but
        change no state, and their rows of `projected` are kept in its page, to be run again if they are accepted.
        Rows after the last sequence's are padding, and their results may be anything.
        """
