"""A prompt that fills the context is refused with its length, which agents use to decide how much to drop."""

import pytest

from farspan.protos.v1.preprocessor_pb2 import PrepareRequest
from farspan.rpc.errors import RequestError
from farspan.rpc.overflow import overflow_lengths
from tests.support.chat_prompts import builder_with, turn
from tests.support.media_files import builder_for, image_part, quadrants, request_for, saved, text_part, write_m3_folder


def check(builder, request, max_model_len, is_estimate):
    request.ClearField("target")
    length = len(builder.prepare(request).token_ids) // 4
    request.MergeFrom(PrepareRequest(target={"vocab_size": 300, "max_model_len": max_model_len, "accepts_media": True}))
    for _ in range(2):  # the second time, some of it may be cached
        with pytest.raises(RequestError) as caught:
            builder.prepare(request)
        assert ("about" in caught.value.message) == is_estimate
        assert overflow_lengths(caught.value) == (max_model_len, pytest.approx(length, rel=0.05 * is_estimate))


@pytest.mark.parametrize(("size", "is_estimate"), [(1000, False), (1500, False), (5000, False), (200_000, True)])
def test_the_length_of_text(tmp_path, size, is_estimate):
    builder, text = builder_with(tmp_path), "word " * (size // 5)
    check(builder, PrepareRequest(text=text), 1000, is_estimate)
    check(builder, PrepareRequest(conversation={"messages": [turn("user", text)]}), 1000, is_estimate)
    check(builder, PrepareRequest(token_ids={"ids": text.encode()}), 1000, False)


@pytest.mark.parametrize(("max_model_len", "is_estimate"), [(500, True), (1000, False)])
def test_the_length_counts_both_images_and_text(tmp_path, max_model_len, is_estimate):
    image = image_part(saved(quadrants().resize((672, 672))))
    request = request_for([image, text_part("word " * 1000)])
    check(builder_for(write_m3_folder(tmp_path)), request, max_model_len, is_estimate)
