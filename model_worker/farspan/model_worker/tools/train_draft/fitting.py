"""Trains the network to put its probability where the target does."""

import random
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from farspan.model_worker.tools.train_draft.batches import Batcher
from farspan.model_worker.tools.train_draft.corpus import Example
from farspan.model_worker.tools.train_draft.network import Batch, DraftNetwork
from farspan.model_worker.tools.train_draft.optimizer import Optimizer

DEPTH = 3  # steps of drafting that training unrolls

_LEARNING_RATE = 3e-3
_WARM_UP_STEPS = 10
_SHARPENING = 1.5  # the power to which the target's probabilities are raised: replies are sampled below temperature 1


def fit(
    network: DraftNetwork,
    batcher: Batcher,
    examples: Sequence[Example],
    max_epochs: int,
    deadline: float,
    report: Callable[[float], None],
) -> None:
    """The learning rate falls to 0 by the last epoch or the `time.monotonic()` deadline, whichever comes first."""
    optimizer, order = Optimizer(network.weights.values()), random.Random(torch.initial_seed())
    began, num_steps, num_seen, done = time.monotonic(), 0, 0, 0.0
    while True:
        for batch in batcher.batches(order.sample(examples, len(examples))):
            steps = network.unroll(batch, DEPTH)
            loss = torch.stack([_cross_entropy(batch, entries, logits) for entries, logits in steps]).sum()
            (loss / batch.is_scored.sum()).backward()
            num_steps, num_seen = num_steps + 1, num_seen + len(batch.lengths)
            optimizer.step(_LEARNING_RATE * min(1, num_steps / _WARM_UP_STEPS) * (1 - done))
            done = max(
                num_seen / (max_epochs * len(examples)), (time.monotonic() - began) / max(deadline - began, 1e-3)
            )
            report(min(done, 1))
            if done >= 1:
                return


@torch.no_grad()
def cumulative_acceptance(network: DraftNetwork, batches: Iterable[Batch]) -> list[float]:
    """For each draft length, the fraction of a reply's positions at which a greedy draft is accepted whole."""
    right, total = [0] * DEPTH, 0
    for batch in batches:
        total += int(batch.is_scored.sum())
        for step, (entries, logits) in enumerate(network.unroll(batch, DEPTH)):
            right[step] += int((logits.argmax(1) == batch.labels[entries]).sum())
    return [count / total for count in right]


def _cross_entropy(batch: Batch, entries: Tensor, logits: Tensor) -> Tensor:
    """Summed over the entries. One counts for as much of the target's probability as the draft's vocabulary holds."""
    probabilities = batch.top_probabilities[entries]
    sharpened = probabilities**_SHARPENING
    weights = sharpened * (probabilities.sum(1, keepdim=True) / sharpened.sum(1, keepdim=True).clamp(min=1e-30))
    return -(weights * logits.log_softmax(1).gather(1, batch.top_ids[entries])).sum()
