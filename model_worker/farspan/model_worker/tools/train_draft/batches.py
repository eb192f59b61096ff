"""From the corpus to batches, in the draft's smaller vocabulary."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from farspan.model_worker.tools.train_draft.corpus import Corpus, Example
from farspan.model_worker.tools.train_draft.network import Batch

_SCORED_TOKENS = 1024  # in a batch


def choose_vocabulary(examples: Sequence[Example], vocab_size: int, count: int) -> Tensor:
    """The `count` tokens to which the model gave the most probability, ascending. Ties go to the lowest id."""
    masses = torch.zeros(vocab_size, dtype=torch.float64)
    for example in examples:
        masses.index_add_(0, example.top_token_ids.flatten(), example.top_logprobs.flatten().double().exp())
    return masses.argsort(descending=True, stable=True)[:count].sort().values


class Batcher:
    def __init__(self, corpus: Corpus, target_ids: Tensor, vocab_size: int, device: torch.device) -> None:
        self._corpus = corpus
        self._device = device
        self._draft_ids = torch.full((vocab_size,), -1).index_copy_(0, target_ids, torch.arange(len(target_ids)))

    def batches(self, examples: Sequence[Example]) -> Iterator[Batch]:
        group, size = [], 0
        for number, example in enumerate(examples, 1):
            group.append(example)
            size += len(example.top_token_ids)
            if size >= _SCORED_TOKENS or number == len(examples):
                columns = (torch.cat(column).to(self._device) for column in zip(*map(self._rows, group), strict=True))
                aux_states, token_ids, positions, *targets = columns
                yield Batch(aux_states.float(), token_ids, positions, [len(it.token_ids) - 1 for it in group], *targets)
                group, size = [], 0

    def _rows(self, example: Example) -> tuple[Tensor, ...]:
        """A reply's first token is never drafted, so the first entry scored is that of the prompt's last token."""
        positions, first = torch.arange(len(example.token_ids) - 1), example.num_prompt_tokens - 1
        top_ids = self._draft_ids[example.top_token_ids[1:].long()]
        probabilities = example.top_logprobs[1:].exp() * (top_ids >= 0)
        return (
            self._corpus.aux_states(example),
            example.token_ids[1:],
            positions,
            (positions >= first) & (positions < positions[-1]),
            pad(self._draft_ids[example.token_ids[2:]], (0, 1), value=-1),
            pad(top_ids.clamp(min=0), (0, 0, first, 1)),
            pad(probabilities, (0, 0, first, 1)),
        )
