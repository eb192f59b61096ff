"""Draft length follows acceptance and load."""

import json

import pytest

from farspan.model_worker.config.worker import WorkerConfig
from farspan.model_worker.startup.build_engine import with_default_speculation
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.engines import random_tokens, seeded, small_engine


class Guessing:
    """Always guesses token 7."""

    round_cost = 0.0

    def propose(self, drafts):
        for draft in drafts:
            while draft.wants_more:
                draft.add(7, 5)

    def observe(self, computed, taps):
        pass


@pytest.fixture
def engine(tmp_path):
    folder, config = write_config(tmp_path, CONFIGS["granitemoe"]), json.dumps({"method": "ngram"})
    engine = small_engine(folder, speculative_config=config, max_num_seqs=64, num_pages=200)
    engine.runner.drafter = Guessing()
    return engine


def request(number, is_right):
    """Nine tokens in ten are the one that is guessed, or none is."""
    bias = {7: 100.0, 8: 78.0} if is_right else {7: -100.0}
    return seeded(number, random_tokens(20, number), max_tokens=100, logit_bias=bias, temperature=10.0, top_k=2)


def test_a_request_that_accepts_gets_long_drafts_and_one_that_does_not_soon_gets_none(engine):
    outputs = engine.generate([request(0, True), request(1, False)])
    assert outputs[0].num_accepted_tokens > 60
    assert outputs[1].num_accepted_tokens == 0 < outputs[1].num_draft_tokens < 30


def test_drafting_comes_back_after_it_has_been_given_up(engine):
    for number in range(4):
        last = engine.generate([request(number, False)])[number]
    assert last.num_draft_tokens == 0
    assert engine.generate([request(9, True)])[9].num_accepted_tokens > 40


def test_drafts_shrink_as_the_batch_fills_the_device(engine):
    def drafted_per_request(count):
        outputs = engine.generate(request(number, True) for number in range(count))
        return sum(output.num_draft_tokens for output in outputs.values()) / count

    assert drafted_per_request(64) < drafted_per_request(1) / 2


@pytest.mark.parametrize(("flag", "drafts"), [(None, True), ("off", False)])
def test_a_server_on_a_cpu_drafts_by_ngram_unless_it_is_told_not_to(tmp_path, flag, drafts):
    config = WorkerConfig(str(write_config(tmp_path, CONFIGS["llama3"])), "cpu", speculative_config=flag)
    engine = small_engine(tmp_path, speculative_config=with_default_speculation(config).speculative_config)
    engine.generate([seeded(0, [7] * 40, max_tokens=20, logit_bias={7: 100.0})])
    assert (engine.speculation_counts.num_accepted_tokens > 0) == drafts
