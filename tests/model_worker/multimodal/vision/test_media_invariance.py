"""A reply about pictures does not depend on where the work is cut."""

from functools import partial

import pytest
import torch

from farspan.kernels.cpu.backend import CpuOps
from tests.support.engines import answers, small_engine
from tests.support.invariance import check_batches_and_chunks, solo_answers
from tests.support.vision_prompts import Picture, media_request, tile

LARGE = Picture(420, 448)  # 240 tokens, so it holds a page's edge wherever it starts
VIDEO = Picture(140, 168, frames=11, seed=1)  # two segments, of 4 and 2 runs of 30 tokens


@pytest.fixture(params=["float32", "bfloat16"])
def new_engine(request, m3):
    return partial(small_engine, m3[0], dtype=request.param)


def test_chunks_may_cut_through_images_and_video(new_engine):
    prompts = [[20, LARGE, 5], [3, VIDEO, 9, Picture(56, 56, seed=2), 1], [200], [125, Picture(28, 28), LARGE]]
    requests = [media_request(number, parts) for number, parts in enumerate(prompts)]
    expected = solo_answers(new_engine(enable_prefix_caching=False), requests)
    check_batches_and_chunks(new_engine, requests, expected, budgets=(2048, 128, 37))


def test_chunks_may_cut_through_tiles(idefics3):
    new_engine = partial(small_engine, idefics3[0])
    requests = [media_request(0, [1, tile(0), tile(1), 2]), media_request(1, [4, tile(1), tile(2), tile(1), 1])]
    check_batches_and_chunks(new_engine, requests, solo_answers(new_engine(), requests), budgets=(2048, 5, 3))


@pytest.mark.parametrize("picture", [LARGE, VIDEO], ids=["image", "video"])
def test_a_prefix_hit_may_end_inside_a_picture(new_engine, picture):
    first, second = media_request(0, [10, picture, 2]), media_request(1, [10, picture, 30])
    (item, *_), engine = second.media, new_engine()
    assert item.run_starts[-1] < 128 < item.end
    engine.generate([first])
    outputs = engine.generate([second])
    assert outputs[1].num_cached_tokens == 128
    assert answers(outputs) == answers(new_engine().generate([second]))


def test_another_picture_of_the_same_size_hits_only_the_text_before_it(new_engine):
    first, second = (media_request(0, [130, Picture(420, 448, seed=seed), 20]) for seed in (0, 1))
    assert first.prompt_ids == second.prompt_ids
    engine = new_engine()
    before, outputs = answers(engine.generate([first])), engine.generate([second])
    assert outputs[0].num_cached_tokens == 128
    assert answers(outputs) == answers(new_engine().generate([second])) != before
    assert engine.generate([second])[0].num_cached_tokens == 384


@pytest.mark.parametrize("caching", [True, False])
def test_a_preempted_request_sees_its_pictures_again(new_engine, caching):
    """Three requests fill the cache, and each then needs one more page."""
    prompts = [[5, LARGE, 3], [50, VIDEO, 6], [2, Picture(448, 420, seed=3), 6]]
    requests = [media_request(number, parts, max_tokens=16) for number, parts in enumerate(prompts)]
    outputs = new_engine(num_pages=6, enable_prefix_caching=caching).generate(requests)
    assert sum(output.num_preemptions for output in outputs.values()) > 0
    assert answers(outputs) == solo_answers(new_engine(), requests)


def test_the_thread_count_has_no_say(m3):
    requests = [media_request(0, [5, LARGE, VIDEO, 3])]
    one, three = (small_engine(m3[0], CpuOps(torch.bfloat16, threads=threads)) for threads in (1, 3))
    assert answers(one.generate(requests)) == answers(three.generate(requests))
