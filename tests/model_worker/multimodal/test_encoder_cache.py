"""The engine's side of media, with a tower that counts its passes."""

import itertools
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from farspan.kv_store.block_hash import hash_blocks, root_hash
from farspan.model_worker.multimodal.encoder_cache import MediaEmbedder
from farspan.model_worker.multimodal.item import MediaItem, RemotePixels
from farspan.model_worker.server.media import RequestMedia
from farspan.protos.v1 import media_pb2
from tests.support.checkpoints import CONFIGS, write_config
from tests.support.drafts import eagle3, save_draft
from tests.support.engines import answers, random_tokens, seeded, small_engine


class CountingTower:
    """A token for each row of pixels, at the cost of 300 of the decoder's for each pass."""

    def __init__(self):
        self.passes = []

    def num_tokens(self, item):
        return item.pixels.shape[1]

    def multiplications(self, item):
        return 300

    def encode(self, item):
        assert isinstance(item.pixels, np.ndarray)
        self.passes.append(item.digest)
        return torch.randn(self.num_tokens(item), 128, generator=torch.Generator().manual_seed(item.digest[0]))


def item(name, *starts, length=20):
    return MediaItem(name.encode(), np.zeros((1, length * len(starts), 1, 3), np.uint8), starts, length)


def request(length, *items, **settings):
    return replace(seeded(0, random_tokens(length), **settings), media=items)


@pytest.fixture
def new_engine(tmp_path):
    def new_engine(cache_bytes=1 << 20, **settings):
        engine = small_engine(write_config(tmp_path / "model", CONFIGS["m3_short"]), **settings)
        engine.media = MediaEmbedder(CountingTower(), 1, cache_bytes)
        return engine

    return new_engine


def test_an_item_that_chunks_cut_through_is_encoded_once_even_with_no_cache(new_engine, tmp_path):
    shown = request(300, item("a", 10, 40, 120), item("b", 280), logit_bias={3: 100.0, 4: 100.0}, max_tokens=30)
    expected = answers(new_engine().generate([shown]))
    assert expected != answers(new_engine().generate([replace(shown, media=())]))
    save_draft(tmp_path / "draft")
    engine = new_engine(0, max_num_batched_tokens=13, speculative_config=eagle3(tmp_path / "draft"))
    assert answers(engine.generate([shown])) == expected
    assert engine.media.encoder.passes == [b"a", b"b"] and engine.speculation_counts.num_accepted_tokens


def test_outputs_are_kept_by_content_and_tenant_within_a_bound(new_engine):
    engine = new_engine(2 * 20 * 128 * 4, enable_prefix_caching=False)
    for names, salt in [("ab", ""), ("ba", ""), ("c", ""), ("ab", ""), ("b", "other")]:
        items = [item(name, 30 * place) for place, name in enumerate(names)]
        engine.generate([replace(request(100, *items), cache_salt=salt)])
    assert b"".join(engine.media.encoder.passes) == b"abcbb"


def with_remote_pixels(engine, shown):
    """The request's answers when its pixels come a few steps after they are asked for, and the items asked for."""
    asked, items = [], []
    for each in shown.media:
        items.append(replace(each, pixels=RemotePixels(each.pixels.shape, partial(asked.append, len(items)))))
    step, steps = engine.step, itertools.count()

    def late_step():
        for remote, each in zip(items, shown.media, strict=True):
            if remote.pixels.is_requested and next(steps) % 3 == 0:
                remote.pixels.array = each.pixels
        return step()

    with mock.patch.object(engine, "step", late_step):
        return answers(engine.generate([replace(shown, media=items)])), asked


@pytest.mark.parametrize("overlap", [False, True])
def test_only_pixels_that_no_cache_stands_in_for_are_asked_for(new_engine, overlap):
    first = request(300, item("a", 10), item("b", 100, 130), item("c", 280))
    later = request(500, *first.media, item("d", 480))
    expected = [answers(new_engine().generate([it])) for it in (first, later)]
    engine = new_engine(0, max_num_batched_tokens=13, overlap=overlap)
    assert with_remote_pixels(engine, first) == (expected[0], [0, 1, 2])
    assert with_remote_pixels(engine, later) == (expected[1], [2, 3])  # the rest is in the prefix cache
    engine = new_engine(enable_prefix_caching=False, overlap=overlap)
    engine.generate([first])
    assert with_remote_pixels(engine, later) == (expected[1], [3])


def test_an_output_that_the_same_step_evicts_is_still_there_for_its_request(new_engine):
    shown = request(100, item("b", 10), item("a", 50))
    expected, engine = answers(new_engine().generate([shown])), new_engine(20 * 128 * 4)
    engine.generate([request(30, item("a", 0))])
    assert with_remote_pixels(engine, shown) == (expected, [0])


def test_the_towers_work_counts_in_a_step_so_streams_keep_flowing(new_engine):
    engine = new_engine()
    engine.scheduler.budget.cost_per_second = 1.0  # the least allowance: 256 beside a stream, which is under one pass
    engine.scheduler.budget.attention_breakeven_len = 1e9
    engine.add(seeded(1, [5], max_tokens=50))
    engine.step()
    engine.add(request(200, *(item(name, 20 * place) for place, name in enumerate("abcdef"))))
    for count in range(1, 7):
        engine.scheduler.budget.cost_per_second = 1.0
        assert 1 in [output.request_id for output in engine.step()]
        assert len(engine.media.encoder.passes) == count


def test_blocks_that_the_reply_completes_cover_the_media_in_them(new_engine):
    engine, items = new_engine(), [item("a", 120), item("b", 230)]
    first = request(250, *items, max_tokens=10)
    tokens = first.prompt_ids + engine.generate([first])[0].token_ids
    hashes = hash_blocks(root_hash(engine.info.model_identity), tokens, [span for it in items for span in it.spans()])
    assert engine.generate([replace(first, prompt_ids=tokens, block_hashes=hashes)])[0].num_cached_tokens == 256
    other = replace(first, prompt_ids=tokens, media=[items[0], item("c", 230)])
    assert engine.generate([other])[0].num_cached_tokens == 128


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([item("a", 90)], "outside the prompt"),
        ([item("a", 30), item("b", 40)], r"media\[1\].*out of order"),
        ([replace(item("a", 0), run_length=19)], "gives 20 tokens, and has 19"),
        ([item("", 0)], "no digest"),
    ],
)
def test_items_that_do_not_fit_the_prompt_are_refused(new_engine, items, words):
    with pytest.raises(ValueError, match=words):
        new_engine().add(request(100, *items))


def test_pixels_must_have_their_shape():
    with pytest.raises(ValueError, match=r"media\[0\] has 5 bytes"):
        RequestMedia([media_pb2.MediaItem(pixels=b"12345", num_frames=1, height=1, width=2)], print)
