"""A request's choices are forked after its prefill."""

from dataclasses import replace

import pytest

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
    assert (len(engine.scheduler.running), engine.num_waiting) == (4, 28)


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
