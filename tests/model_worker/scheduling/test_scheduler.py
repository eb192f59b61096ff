import math
import random
import subprocess
import sys
import tracemalloc
from array import array
from dataclasses import replace

import pytest

from farspan.kv_store.block_hash import root_hash
from farspan.kv_store.block_pool import BlockPool
from farspan.model_worker.scheduling.budget import StepBudget
from farspan.model_worker.scheduling.connector import KVConnector
from farspan.model_worker.scheduling.kv_cache_manager import KVCacheManager
from farspan.model_worker.scheduling.scheduler import Scheduler
from farspan.model_worker.scheduling.sequence import Sequence


def sequence_of(tokens, max_tokens=1, salt=""):
    return Sequence(array("i", tokens), len(tokens), len(tokens) + max_tokens, root_hash("model", salt), [])


def digest(before, token):
    return hash((before, token))


def continuation(tokens, count):
    """What the fake model says with no cache at all."""
    state, output = 0, []
    for token in tokens:
        state = digest(state, token)
    for _ in range(count):
        output.append(state % 1000)
        state = digest(state, output[-1])
    return output


class StrictConnector(KVConnector):
    def chunk_end(self, sequence, end):
        assert sequence.row >= 0, "a connector forgets a sequence when it is preempted"
        return end


def cache_of(num_pages, caching=True, stride=1):
    return KVCacheManager(BlockPool(num_pages + -num_pages % stride, stride), caching, StrictConnector())


class FakeWorker:
    """A slot holds a digest of its token and of all before it, so a wrong page anywhere shows in a later answer."""

    def __init__(
        self,
        num_pages,
        max_tokens=512,
        max_num_seqs=8,
        overlap=False,
        attention_breakeven_len=1e9,
        caching=True,
        stride=1,
    ):
        self.budget = StepBudget(max_tokens, attention_breakeven_len, cost_per_second=math.inf)
        self.scheduler = Scheduler(cache_of(num_pages, caching, stride), self.budget, max_num_seqs)
        self.overlap, self.in_flight = overlap, []
        self.slots, self.tables, self.last_drawn = {}, {}, {}
        self.live, self.num_computed = set(), 0

    def add(self, tokens, max_tokens=1, salt="", **place):
        sequence = replace(sequence_of(tokens, max_tokens, salt), **place)
        self.scheduler.add(sequence)
        self.live.add(sequence)
        return sequence

    def end(self, sequence):
        self.live.remove(sequence)
        self.scheduler.end(sequence)

    def step(self):
        chunks = self.scheduler.plan()
        assert sum(chunk.end - chunk.start for chunk in chunks) <= self.budget.max_tokens
        assert len({chunk.row for chunk in chunks}) == len(chunks)
        assert chunks or self.in_flight or not self.live, "stuck"
        done = [(chunk, self.compute(chunk)) for chunk in chunks]
        if self.overlap:
            done, self.in_flight = self.in_flight, done
        for chunk, token in done:
            if chunk.sequence in self.live:
                self.scheduler.commit(chunk, [token] * chunk.samples)
                if len(chunk.sequence.token_ids) == chunk.sequence.max_len:
                    self.end(chunk.sequence)
        pool = self.scheduler.cache.pool
        held = {page for sequence in self.scheduler.running for page in sequence.pages}
        fullest = max(sum(page % pool.stride == residue for page in held) for residue in range(pool.stride))
        assert fullest * pool.stride + pool.num_free == pool.num_pages
        return {chunk.sequence: chunk.end - chunk.start for chunk in chunks}

    def compute(self, chunk):
        assert chunk.start < chunk.end
        table = self.tables.setdefault(chunk.row, {})
        table.update(enumerate(chunk.pages, chunk.first_block))
        stride = self.scheduler.cache.pool.stride
        assert all(page % stride == block % stride for block, page in enumerate(chunk.pages, chunk.first_block))
        known = chunk.sequence.token_ids

        def slot(position):
            return table[position // 128], position % 128

        def before(position):
            return self.slots[slot(position - 1)] if position else 0

        for position in range(0, chunk.start, 128):  # every page of the context continues the one before
            assert self.slots[slot(position)] == digest(before(position), known[position])
        for position in range(chunk.start, chunk.end):
            token = known[position] if position < len(known) else self.last_drawn[chunk.row]
            self.slots[slot(position)] = digest(before(position), token)
        self.num_computed += chunk.end - chunk.start
        if not chunk.samples:
            return None
        self.last_drawn[chunk.row] = before(chunk.end) % 1000
        return self.last_drawn[chunk.row]

    def drain(self):
        while self.live:
            self.step()


def tokens(count, seed=0):
    return random.Random(seed).choices(range(1000), k=count)


def output_of(sequence):
    return list(sequence.token_ids[sequence.num_prompt_tokens :])


@pytest.mark.parametrize(("overlap", "stride"), [(False, 1), (True, 1), (True, 4)])
def test_random_workloads_get_the_answers_of_an_uncached_model(overlap, stride):
    num_preemptions = num_cached = 0
    for seed in range(24):
        rng = random.Random(seed)
        max_tokens, max_num_seqs = rng.choice([3, 37, 128, 300, 2048]), rng.choice([1, 3, 16])
        num_pages, breakeven_len = rng.randint(6, 14), rng.choice([50, 1e9])
        worker = FakeWorker(num_pages, max_tokens, max_num_seqs, overlap, breakeven_len, seed % 8 > 0, stride)
        stems, sequences = [tokens(512, stem) for stem in range(3)], []
        for _ in range(16):
            prompt = rng.choice(stems)[: rng.choice([1, 127, 128, 129, 255, 256, 257, 500])]
            if sequences and rng.random() < 0.3:
                prompt = list(rng.choice(sequences).token_ids[:512])
            prompt += tokens(rng.choice([0, 0, 5]), rng.random())
            place = {"priority": rng.randint(-1, 1), "queued_at": rng.random()} if seed % 3 == 0 else {}
            sequences.append(worker.add(prompt, rng.randint(1, 200), **place))
            for _ in range(rng.choice([0, 0, 1, 30])):
                worker.step()
            if rng.random() < 0.2 and (victim := rng.choice(sequences)) in worker.live:
                worker.end(victim)
        finishing = set(worker.live)
        worker.drain()
        for sequence in sequences:
            output = output_of(sequence)
            assert output == continuation(sequence.token_ids[: sequence.num_prompt_tokens], len(output))
            assert sequence not in finishing or len(sequence.token_ids) == sequence.max_len
            assert sequence.num_cached_tokens < sequence.num_prompt_tokens
            num_cached += sequence.num_cached_tokens
        assert worker.scheduler.cache.pool.num_free == worker.scheduler.cache.pool.num_pages
        assert worker.scheduler.num_preemptions == sum(sequence.num_preemptions for sequence in sequences)
        num_preemptions += worker.scheduler.num_preemptions
    assert num_preemptions > 25 and num_cached > 10_000


def test_short_requests_wait_for_the_pages_of_first_blocks_and_are_not_preempted():
    worker = FakeWorker(8, stride=4)
    for seed in range(5):
        worker.add(tokens(10, seed), 3)
    assert len(worker.step()) == 2
    worker.drain()
    assert worker.scheduler.num_preemptions == 0


@pytest.mark.parametrize(("length", "cached"), [(128, 0), (129, 128), (256, 128), (257, 256), (400, 384)])
def test_a_repeated_prompt_computes_only_its_last_block(length, cached):
    worker = FakeWorker(16)
    worker.add(tokens(length))
    worker.drain()
    again = worker.add(tokens(length))
    assert worker.step() == {again: length - cached}
    assert again.num_cached_tokens == cached


@pytest.mark.parametrize(("salt", "caching", "cached"), [("", True, 256), ("other", True, 0), ("", False, 0)])
def test_the_next_turn_finds_the_generated_tokens_in_the_cache(salt, caching, cached):
    worker = FakeWorker(16, caching=caching)
    turn = worker.add(tokens(100), 200)
    worker.drain()
    next_turn = worker.add(list(turn.token_ids), salt=salt)
    worker.drain()
    assert next_turn.num_cached_tokens == cached


def test_the_last_token_is_never_computed_so_its_block_is_not_cached():
    worker = FakeWorker(16, overlap=True)
    turn = worker.add(tokens(100), 28)
    worker.drain()
    next_turn = worker.add([*turn.token_ids, 1, 2])
    worker.drain()
    assert next_turn.num_cached_tokens == 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("num_pages", [20, 100])
def test_requests_that_arrive_together_compute_their_prefix_once(overlap, num_pages):
    worker = FakeWorker(num_pages, overlap=overlap)
    choices = [worker.add(tokens(2000), 20) for _ in range(4)]
    worker.drain()
    assert [choice.num_cached_tokens for choice in choices] == [0, 1920, 1920, 1920]
    assert worker.num_computed == 2000 + 3 * 80 + 4 * 19


def test_a_follower_takes_over_when_its_leader_is_cancelled():
    worker = FakeWorker(100)
    leader, follower = worker.add(tokens(2000)), worker.add(tokens(2000))
    worker.step()
    worker.end(leader)
    worker.drain()
    assert (follower.num_cached_tokens, output_of(follower)) == (512, continuation(tokens(2000), 1))


def test_the_youngest_is_preempted_and_its_own_blocks_do_not_count_as_cached():
    worker = FakeWorker(5)
    elder, younger = worker.add(tokens(250, 1), 100), worker.add(tokens(240, 2), 100)
    worker.drain()
    assert (elder.num_preemptions, younger.num_preemptions, younger.num_cached_tokens) == (0, 1, 0)
    assert worker.num_computed == 349 + 339  # both its blocks were still there


def test_streams_and_short_requests_advance_beside_a_long_prefill():
    worker = FakeWorker(400, max_tokens=2048, attention_breakeven_len=500)
    stream, long = worker.add(tokens(5, 1), 2000), worker.add(tokens(20_000, 2))
    worker.step()
    while long.num_computed < 10_000:
        start = long.num_computed
        granted = worker.step()
        assert granted[stream] == 1
        assert worker.budget.cost(start, granted[long]) < 512 + 25
    short = worker.add(tokens(100, 3))
    assert worker.step().keys() == {stream, long, short}
    assert short not in worker.live


def test_a_short_request_advances_when_one_deep_token_costs_more_than_the_step():
    worker = FakeWorker(400, attention_breakeven_len=1)
    long = worker.add(tokens(5000, 1))
    while long.num_computed < 2000:
        worker.step()
    short = worker.add(tokens(16, 2))
    assert worker.step() == {long: 16, short: 16}


def test_a_lone_prefill_gets_large_chunks_that_shrink_with_depth():
    worker = FakeWorker(400, max_tokens=2048, attention_breakeven_len=2000)
    long = worker.add(tokens(30_000))
    sizes = []
    while worker.live:
        sizes.append(worker.step()[long])
    assert sizes[:3] == [2048] * 3 and 500 < sizes[-2] < 600


@pytest.mark.parametrize(("tokens_per_second", "alone", "beside_a_stream"), [(50, 512, 256), (1600, 3200, 400)])
def test_chunks_follow_the_speed_of_the_device(tokens_per_second, alone, beside_a_stream):
    budget = StepBudget(8192)
    scheduler, long = Scheduler(cache_of(400), budget, 4), sequence_of(tokens(30_000))

    def step():
        chunks = scheduler.plan()
        for chunk in chunks:
            scheduler.commit(chunk, [1] * chunk.samples)
        budget.record(chunks, sum(chunk.end - chunk.start for chunk in chunks) / tokens_per_second)
        return chunks[0].end - chunks[0].start

    scheduler.add(long)
    assert [step() for _ in range(3)] == pytest.approx([512, alone, alone], abs=1)
    scheduler.add(sequence_of([5], 100))
    assert [step() for _ in range(3)] == pytest.approx([beside_a_stream] * 3, abs=1)
    scheduler.end(scheduler.running[-1])
    assert [step() for _ in range(20)] == pytest.approx([beside_a_stream] * 19 + [alone], abs=1)


def test_a_flood_of_short_requests_does_not_starve_a_long_one():
    worker = FakeWorker(400, max_num_seqs=64)
    long = worker.add(tokens(2048))
    for step in range(16):
        for number in range(8):
            worker.add(tokens(100, 8 * step + number + 1))
        worker.step()
    assert long not in worker.live


def test_a_request_that_does_not_fit_is_overtaken_but_not_for_ever():
    worker = FakeWorker(10)
    first, second = worker.add(tokens(1000, 1), 20), worker.add(tokens(1200, 2))
    for step in range(60):
        short = worker.add(tokens(5, step), 1 if step == 5 else 8)
        worker.step()
        if step == 0:
            assert short in worker.scheduler.running and first in worker.live
    assert second not in worker.live


@pytest.mark.parametrize("is_running", [False, True])
def test_short_requests_pass_one_that_needs_nearly_the_whole_cache_and_it_still_ends(is_running):
    worker = FakeWorker(100, max_num_seqs=16)
    if not is_running:
        worker.add(tokens(300, 1), 10)
        worker.step()
    long, waits = worker.add(tokens(99 * 128, 2)), []
    while long in worker.live:
        short, num_steps = worker.add(tokens(3, len(waits)), 4), 0
        while not output_of(short):
            worker.step()
            num_steps += 1
        waits.append(num_steps)
    assert waits[:-3] == [1] * (len(waits) - 3) and 40 < len(waits) < 70 and long.num_preemptions == 0


def test_a_short_request_is_found_behind_any_number_of_long_ones():
    worker = FakeWorker(40)
    for seed in range(200):
        worker.add(tokens(30 * 128, seed))
    worker.step()
    short = worker.add(tokens(3))
    assert short in worker.step() and len(worker.scheduler.running) == 1


def test_two_long_requests_that_do_not_fit_together_run_in_turn_with_no_work_lost():
    worker = FakeWorker(40)
    for seed in range(2):
        worker.add(tokens(25 * 128, seed))
    worker.drain()
    assert (worker.scheduler.num_preemptions, worker.num_computed) == (0, 50 * 128)


def test_priority_and_then_age_decide_who_goes_first():
    worker = FakeWorker(40, max_num_seqs=1)
    places = [{}, {"priority": 1, "queued_at": 0.0}, {"queued_at": 0.0}, {"priority": -1}]
    usual, least, resumed, urgent = (worker.add(tokens(5, seed), **place) for seed, place in enumerate(places))
    assert [next(iter(worker.step())) for _ in places] == [urgent, resumed, usual, least]


@pytest.mark.parametrize(("num_pages", "max_num_seqs"), [(40, 1), (3, 8)], ids=["rows", "pages"])
def test_a_higher_priority_preempts_a_lower(num_pages, max_num_seqs):
    worker = FakeWorker(num_pages, max_num_seqs=max_num_seqs)
    usual = worker.add(tokens(300, 1), 50)
    worker.step()
    urgent = worker.add(tokens(200, 2), priority=-1)
    worker.step()
    assert urgent not in worker.live and usual.num_preemptions == 1
    worker.drain()
    assert output_of(usual) == continuation(tokens(300, 1), 50)


def test_a_decode_step_allocates_no_more_at_a_million_tokens():
    def peak_bytes(length):
        scheduler = Scheduler(cache_of(9000), StepBudget(1 << 21, cost_per_second=math.inf), 4)
        prompt = sequence_of(array("i", [7]) * length, 300)
        for sequence in (prompt, sequence_of(array("i", [8]) * (9000 * 128 - 1))):  # the second has to wait
            scheduler.add(sequence)
        scheduler.commit(*scheduler.plan(), [1])
        peaks = []
        for _ in range(200):
            tracemalloc.start()
            scheduler.commit(*scheduler.plan(), [1])
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        return sorted(peaks)[-5]  # a growing list moves now and then

    assert peak_bytes(1 << 20) < 2 * peak_bytes(1 << 10)


def test_the_scheduler_imports_no_torch():
    code = (
        "import sys, farspan.model_worker.scheduling.scheduler, farspan.model_worker.config.worker; print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "farspan.kv_store.block_pool" in modules and "torch" not in modules


@pytest.mark.parametrize(("length", "is_whole"), [(512, True), (600, True), (700, False)])
def test_a_prompt_just_over_the_allowance_takes_one_step(length, is_whole):
    scheduler = Scheduler(cache_of(8), StepBudget(2048, attention_breakeven_len=8000), 4)
    scheduler.add(sequence_of(tokens(length)))
    (chunk,) = scheduler.plan()
    assert chunk.samples == is_whole


@pytest.mark.parametrize(
    ("num_pages", "max_tokens", "max_output", "expected"),
    [(4, 512, 99, [8, 8]), (3, 512, 99, [8, 1]), (4, 10, 99, [4, 4]), (4, 512, 5, [3, 3])],
    ids=["enough", "pages", "token budget", "max_tokens"],
)
def test_lookahead_slots_come_from_what_is_spare_and_preempt_nobody(num_pages, max_tokens, max_output, expected):
    scheduler = Scheduler(cache_of(num_pages), StepBudget(512, cost_per_second=math.inf), 4, num_lookahead_tokens=8)
    for token in (1, 2):
        scheduler.add(sequence_of([token] * 126, max_output))
    for chunk in scheduler.plan():
        assert chunk.samples and chunk.num_lookahead_tokens == 0
        scheduler.commit(chunk, [7])
    scheduler.budget.max_tokens = max_tokens
    first, _ = chunks = scheduler.plan()
    assert [chunk.num_lookahead_tokens for chunk in chunks] == expected and scheduler.num_preemptions == 0
    scheduler.commit(first, [7, 7, 7])  # two drafts were accepted, which completes a block
    assert (first.sequence.num_uncomputed, first.sequence.num_cached_blocks) == (1, 1)
