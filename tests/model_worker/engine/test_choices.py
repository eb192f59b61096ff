"""A request's choices are forked after its prefill."""

import itertools
import random
from dataclasses import replace

import pytest

from farspan.model_worker.engine.choices import Choices
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.engines import answers, random_tokens, seeded, small_engine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("model"), CONFIGS["m3_short"])


def choices(count, length, **settings):
    return [seeded(number, random_tokens(length), **settings) for number in range(count)]


def as_one(requests):
    return replace(requests[0], forks=requests[1:])


@pytest.mark.parametrize("length", [5, 128, 257])
@pytest.mark.parametrize(
    "settings", [{}, {"overlap": True}, {"enable_prefix_caching": False}, {"num_pages": 4}], ids=str
)
def test_forks_give_the_bits_of_separate_requests(folder, length, settings):
    requests = choices(10, length)
    requests[3] = replace(requests[3], generated_ids=[7, 8])
    requests[4] = replace(requests[4], generated_ids=[7] * 6)  # it has already ended
    engine = small_engine(folder, max_num_batched_tokens=100, **settings)
    assert answers(engine.generate([as_one(requests)])) == answers(small_engine(folder).generate(requests))
    assert engine.num_waiting == 0 and engine.scheduler.cache.pool.num_free == engine.scheduler.cache.pool.num_pages


def test_a_short_request_gets_in_at_once_during_the_prefill_and_after_it(folder):
    engine = small_engine(folder, num_pages=24, max_num_batched_tokens=256)
    engine.add(as_one(choices(32, 1500, max_tokens=50)))
    for number in range(100, 112):
        engine.add(seeded(number, [5, 6, 7], max_tokens=1))
        assert number in [output.request_id for output in engine.step()]
    assert (len(engine.scheduler.running), engine.num_waiting) == (6, 26)


def test_no_few_requests_take_every_place_and_a_small_one_is_not_kept_behind_them(folder):
    engine = small_engine(folder, max_num_seqs=32)
    for first in (0, 100):
        engine.add(as_one([seeded(first + it, [5], max_tokens=500) for it in range(50)]))
    for number in range(200, 300):
        engine.add(replace(seeded(number, [number], max_tokens=500), group="a list of prompts"))
    for _ in range(5):
        engine.step()
    engine.add(as_one([seeded(number, [5], max_tokens=1) for number in (300, 301)]))
    assert len(engine.scheduler.running) == 26
    assert {300, 301} <= {output.request_id for _ in range(2) for output in engine.step()}


@pytest.mark.parametrize("seed", range(20))
def test_every_choice_starts_once_and_after_its_prompt_whatever_is_cancelled(seed):
    rng, ids = random.Random(seed), itertools.count()
    held, waiting, running, prefilled = Choices(rng.choice([1, 8, 32])), {}, {}, set()

    def start(request):
        prompt = waiting.pop(request.id)
        assert prompt in prefilled or prompt not in running.values()
        running[request.id] = prompt

    for step in itertools.count():
        if step < 30:
            requests = [seeded(next(ids), [step]) for _ in range(rng.choice([1, 2, 9]))]
            waiting |= {it.id: step for it in requests}
            if held.add(replace(as_one(requests), group=rng.choice([None, "a", "b"]))):
                start(requests[0])
        elif not (waiting or running):
            break
        for request in held.to_start():
            start(request)
        assert running
        held.on_first_token(chosen := rng.choice(list(running)))
        prefilled.add(running[chosen])
        held.on_end(ended := rng.choice([*running, *waiting]))
        (waiting if ended in waiting else running).pop(ended)
        assert held.num_held == len(waiting)
    assert not any(value for value in vars(held).values() if isinstance(value, dict))


def test_a_fork_takes_over_from_a_cancelled_choice_and_may_be_cancelled_itself(folder):
    requests, engine = choices(4, 400), small_engine(folder, max_num_batched_tokens=150)
    engine.add(as_one(requests))
    engine.step()
    engine.cancel(0)
    engine.cancel(2)
    assert answers(engine.generate([])) == answers(small_engine(folder).generate(requests[1::2]))


def test_a_bad_fork_refuses_the_whole_request(folder):
    first, second = choices(2, 5)
    engine = small_engine(folder)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        engine.add(as_one([first, replace(second, generated_ids=[10**6])]))
    assert not engine.has_work
