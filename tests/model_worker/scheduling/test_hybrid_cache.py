"""The scheduler over sliding windows and recurrent states, with a fake model that checks each page it reads."""

import math
import random

import pytest

from farspan.kv_store.block_pool import NO_PAGE, BlockPool
from farspan.kv_store.cache_spec import BoundedSpec
from farspan.model_worker.scheduling.hybrid_cache_manager import HybridKVCacheManager
from farspan.model_worker.scheduling.resume_points import resume_points
from tests.model_worker.scheduling.test_scheduler import FakeWorker, continuation, output_of, tokens

STATE = BoundedSpec(1, state_bytes=1)
SPECS = {"state": STATE} | {f"window of {size}": BoundedSpec(size - 1, 1) for size in (1, 50, 128, 129, 300)}
each_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


class HybridWorker(FakeWorker):
    def __init__(self, spec, num_pages=4096, spare_pages=200, max_tokens=512, caching=True, **settings):
        super().__init__(num_pages, max_tokens, **settings)
        self.spec, self.bounded_tables, self.contents, self.most_held = spec, {}, {}, 0
        self.pool = BlockPool(spec.pages_per_sequence + spec.pages_in_flight(max_tokens) + spare_pages)
        self.scheduler.cache = HybridKVCacheManager(BlockPool(num_pages), self.pool, spec, max_tokens, caching)

    def step(self):
        computed = super().step()
        held = {page for sequence in self.scheduler.running for page in sequence.bounded_pages} - {NO_PAGE}
        assert len(held) + self.pool.num_free == self.pool.num_pages
        self.most_held = max(self.most_held, len(held))
        return computed

    def compute(self, chunk):
        token, own = super().compute(chunk), self.bounded_tables.setdefault(chunk.row, {})
        assert len(chunk.bounded_pages) == len(chunk.pages)
        own.update(enumerate(chunk.bounded_pages, chunk.first_block))

        def truth(position):
            return self.slots[self.tables[chunk.row][position // 128], position % 128]

        def place(position):
            page = own[position // 128]
            return page if self.spec.is_recurrent or page == NO_PAGE else (page, position % 128)

        for position in range(max(0, chunk.start - self.spec.lookback), chunk.start):
            assert self.contents[place(position)] == truth(position)
        for position in range(chunk.start, chunk.end):
            if place(position) != NO_PAGE:
                self.contents[place(position)] = truth(position)
            else:
                assert self.spec.is_recurrent and position // 128 < (chunk.end - 1) // 128
        return token

    def run(self, prompt, max_tokens=1):
        sequence = self.add(prompt, max_tokens)
        self.drain()
        assert output_of(sequence) == continuation(prompt, max_tokens)
        return sequence


@each_spec
@pytest.mark.parametrize("overlap", [False, True])
def test_random_workloads_get_the_answers_of_an_uncached_model(spec, overlap):
    num_preemptions = num_cached = 0
    for seed in range(8):
        rng = random.Random(seed)
        sizes = rng.choice([9, 14, 60]), rng.choice([0, 2, 5, 40]), rng.choice([37, 128, 300, 2048])
        worker = HybridWorker(spec, *sizes, caching=seed > 0, overlap=overlap)
        stems, sequences = [tokens(800, stem) for stem in range(2)], []
        for _ in range(12):
            prompt = rng.choice(stems)[: rng.choice([1, 127, 128, 129, 255, 256, 257, 500, 800])]
            if sequences and rng.random() < 0.3:
                prompt = list(rng.choice(sequences).token_ids[:800])
            prompt += tokens(rng.choice([0, 5, 140]), rng.random())
            sequences.append(worker.add(prompt, rng.randint(1, 150), priority=rng.randint(-1, 1) * (seed % 2)))
            for _ in range(rng.choice([0, 0, 1, 30])):
                worker.step()
            if rng.random() < 0.2 and (victim := rng.choice(sequences)) in worker.live:
                worker.end(victim)
        worker.drain()
        for sequence in sequences:
            output = output_of(sequence)
            assert output == continuation(sequence.token_ids[: sequence.num_prompt_tokens], len(output))
            num_cached += sequence.num_cached_tokens
        assert worker.pool.num_free == worker.pool.num_pages
        num_preemptions += worker.scheduler.num_preemptions
    assert num_preemptions > 1 and num_cached > 2000


@each_spec
@pytest.mark.parametrize("drops_reasoning", [False, True])
def test_each_turn_of_a_conversation_recomputes_at_most_a_block(spec, drops_reasoning):
    rng, worker, history, computed = random.Random(0), HybridWorker(spec, spare_pages=24), tokens(700), []
    for turn in range(30):
        opening = [1, 2, 3]  # as `<think>`, which a template drops with the reasoning
        prompt = history + tokens(rng.randint(1, 400), turn) + opening
        sequence = worker.run(prompt, rng.randint(1, 200))
        common = next((at for at, pair in enumerate(zip(computed, prompt, strict=False)) if len(set(pair)) > 1), None)
        assert (len(computed) if common is None else common) - sequence.num_cached_tokens < 128
        computed = list(sequence.token_ids[:-1])
        history = prompt[: -len(opening)] + tokens(20, -turn) if drops_reasoning else list(sequence.token_ids)


@each_spec
def test_a_long_prefill_holds_a_bounded_number_of_pages(spec):
    worker = HybridWorker(spec, spare_pages=500, overlap=True)
    worker.run(tokens(20_000), 3)
    assert worker.most_held <= spec.pages_per_sequence + spec.pages_in_flight(512)
    assert worker.pool.num_pages - len(worker.pool._free[0].untouched) <= worker.most_held + 7 * spec.pages_per_sequence


@pytest.mark.parametrize("spec", [STATE, SPECS["window of 300"]], ids=["state", "window"])
def test_a_place_where_prompts_parted_becomes_a_resume_point(spec):
    worker, system = HybridWorker(spec), tokens(3 * 128 + 7)
    first, second, third = (worker.run(system + tokens(900, seed)) for seed in (1, 2, 3))
    assert [it.num_cached_tokens for it in (first, second, third)] == [0, 0, 384]
    assert [it.num_matched_tokens for it in (first, second, third)] == [0, 384, 384]


@each_spec
def test_requests_that_arrive_together_share_the_prefill_of_their_prefix(spec):
    worker, system = HybridWorker(spec), tokens(9 * 128 + 7)
    sequences = [worker.add(system + tokens(700, seed)) for seed in (1, 2, 3)]
    worker.drain()
    assert [it.num_cached_tokens for it in sequences] == [0, 9 * 128, 9 * 128]


@each_spec
def test_a_preempted_sequence_resumes_from_its_last_block_edge(spec):
    worker = HybridWorker(spec, max_num_seqs=1)
    sequence = worker.add(tokens(300), 400)
    while len(sequence.token_ids) < 650:
        worker.step()
    worker.add(tokens(10, 1), priority=-1)
    worker.drain()
    assert sequence.num_preemptions == 1 and worker.num_computed == 699 + 10 + 649 % 128


def test_drafts_stop_before_the_last_token_of_a_states_block():
    for length, expected in [(100, 8), (120, 7), (126, 1), (127, 0), (128, 0), (129, 8)]:
        worker = HybridWorker(STATE)
        worker.add(tokens(length - 1), 50)
        worker.step()
        worker.scheduler._num_lookahead_tokens = 8
        assert [chunk.num_lookahead_tokens for chunk in worker.scheduler.plan()] == [expected]


@pytest.mark.parametrize("num_blocks", [20, 1000, 8192])
def test_a_prompt_has_few_resume_points_and_none_far_from_an_edit(num_blocks):
    points = resume_points(128 * num_blocks + 50, STATE)
    assert len(points) <= math.log2(num_blocks)
    for edit in range(num_blocks - 8):
        assert edit - max((point for point in points if point <= edit), default=0) <= 4 * (num_blocks - edit)
