import random

import pytest
from tokenizers import Tokenizer, decoders, models

from farspan.checkpoint.files import resolve_checkpoint
from farspan.checkpoint.vocabulary import Vocabulary
from farspan.common.errors import StartupError
from farspan.parser_service.server.detokenizer import TokenStream
from farspan.parser_service.server.stop_strings import StopMatcher
from tests.support.server import SMOL

PIECES = ["a", "b", "c", "ab", "ba", "abc", "cab", "é", ""]
LETTERS = Vocabulary([piece.encode() for piece in PIECES], frozenset())
BYTES = Vocabulary([bytes([byte]) for byte in range(256)], frozenset())


def feed_in_batches(stream, token_ids, rng):
    text, start = "", 0
    while start < len(token_ids) and stream.matched_stop is None:
        end = start + rng.randint(1, 5)
        text += stream.feed(token_ids[start:end])
        start = end
    return text if stream.matched_stop else text + stream.finish()


@pytest.mark.slow
def test_text_equals_the_tokenizers_own_for_any_tokens():
    folder = resolve_checkpoint(SMOL, weights=False)
    oracle, vocabulary, rng = (
        Tokenizer.from_file(str(folder / "tokenizer.json")),
        Vocabulary.load(folder),
        random.Random(0),
    )
    everything = list(range(oracle.get_vocab_size()))
    samples = [everything] + [[rng.randrange(300) for _ in range(30)] for _ in range(300)]  # specials and lone bytes
    for token_ids in samples:
        assert feed_in_batches(TokenStream(vocabulary), token_ids, rng) == oracle.decode(token_ids)


def test_sentencepiece_spaces_and_fallback_bytes(tmp_path):
    vocab = {"▁a": 0, "b": 1, "<0xC3>": 2, "<0xA9>": 3}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert (
        "b" + TokenStream(Vocabulary.load(tmp_path)).feed([0, 2, 3, 0]) == tokenizer.decode([1, 0, 2, 3, 0]) == "b aé a"
    )

    tokenizer.decoder = decoders.WordPiece()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(StartupError, match="WordPiece"):
        Vocabulary.load(tmp_path)


def test_a_character_comes_only_when_it_is_whole():
    stream = TokenStream(BYTES)
    assert [stream.feed([byte]) for byte in "a🙂".encode() + b"\xe2"] == ["a", "", "", "", "🙂", ""]
    assert stream.finish() == "\ufffd"


def test_hidden_special_and_unknown_tokens_give_no_text_but_count():
    stream = TokenStream(Vocabulary([b"a", b"<s>", b"."], frozenset({1})), hidden_ids=[2])
    assert (stream.feed([0, 1, 2, 99, 0]), stream.num_tokens) == ("aa", 5)


def whole_text_oracle(token_ids, stops, min_tokens):
    text = ""
    for count, token in enumerate(token_ids, 1):
        before, text = len(text), text + PIECES[token]
        starts = [i for stop in stops for i in range(len(text)) if text.startswith(stop, i) and i + len(stop) > before]
        if starts and count > min_tokens:
            return text[: min(starts)], count
    return text, len(token_ids)


def test_stop_strings_agree_with_a_whole_text_search_under_any_batching():
    rng, num_stopped = random.Random(1), 0
    for _ in range(4000):
        stops = ["".join(rng.choices("abcé", k=rng.randint(1, 6))) for _ in range(rng.randint(1, 3))]
        token_ids, min_tokens = rng.choices(range(len(PIECES)), k=20), rng.choice([0, 0, 3, 10])
        stream = TokenStream(LETTERS, stops, min_tokens)
        text = feed_in_batches(stream, token_ids, rng)
        assert (text, stream.num_tokens) == whole_text_oracle(token_ids, stops, min_tokens)
        num_stopped += stream.matched_stop is not None
    assert 1000 < num_stopped < 3500


def test_only_a_possible_start_of_a_stop_string_is_held_back():
    matcher = StopMatcher(["<end>"])
    assert [matcher.feed(piece) for piece in ("x<e", "n", "e <", "b>")] == ["x", "", "<ene ", "<b>"]


def test_a_run_of_near_matches_is_not_held_without_limit():
    matcher = StopMatcher(["a" * 50 + "b"])
    assert sum(len(matcher.feed("a")) for _ in range(10_000)) == 10_000 - 50
