import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from farspan.checkpoint.files import resolve_checkpoint
from farspan.checkpoint.tokenizer_config import TokenizerConfig
from farspan.services.preprocessor.tokenizing import turn_cache
from farspan.services.preprocessor.tokenizing.tokenizer import PromptTokenizer, TooManyTokens
from farspan.services.preprocessor.tokenizing.turn_cache import PieceCache
from tests.support.server import SMOL

WORDS = [
    "the",
    " cat",
    "  ",
    "\n",
    "\n\n",
    " ",
    "12",
    "7",
    "é",
    "e\u0301",
    "你好",
    "🙂",
    "'s",
    "<",
    "|>",
    "<tag",
    "word",
]


class Counting(PromptTokenizer):
    num_chars = 0

    def encode_each(self, texts):
        self.num_chars += sum(map(len, texts))
        return super().encode_each(texts)


def load(folder):
    return Counting(folder / "tokenizer.json", TokenizerConfig.load(folder))


@pytest.fixture(scope="module")
def smol():
    return load(resolve_checkpoint(SMOL, weights=False))


def check_random_conversations(tokenizer, monkeypatch):
    monkeypatch.setattr(turn_cache, "MIN_PIECE_CHARS", 5)
    rng, cache = random.Random(0), PieceCache(tokenizer, 20_000)
    marks = [tokenizer.trust(text) for text in tokenizer.special_ids]
    for _ in range(30):
        text = ""
        for _ in range(10):
            text += "".join(rng.choice(rng.choice([WORDS, WORDS, marks])) for _ in range(rng.randint(1, 8)))
            assert cache.encode(text, b"", 10_000).tolist() == tokenizer.encode(text).tolist()


@pytest.mark.parametrize("model", [SMOL, "ibm-granite/granite-3.1-1b-a400m-instruct"])
@pytest.mark.slow
def test_pieces_give_the_ids_of_a_full_pass(model, monkeypatch):
    check_random_conversations(load(resolve_checkpoint(model, weights=False)), monkeypatch)


@pytest.mark.parametrize(
    "other",
    [
        AddedToken("<b>", special=True, lstrip=True),
        AddedToken("<b>", special=True, rstrip=True),
        AddedToken("<b>", special=True, normalized=True),
        AddedToken("<b>", special=True, single_word=True),
        AddedToken("word", single_word=True, normalized=False),
        *(AddedToken(f"<tag{digit}", normalized=False) for digit in range(1, 10)),
    ],
    ids=repr,
)
def test_so_they_do_where_tokens_reach_across_a_cut(tmp_path, monkeypatch, other):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Prepend("^")])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.train_from_iterator(["".join(WORDS) + "0123456789"] * 3, trainers.BpeTrainer(vocab_size=60))
    tokenizer.add_tokens([AddedToken("<a>", special=True), other])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    check_random_conversations(load(tmp_path), monkeypatch)


@pytest.mark.slow
def test_a_turn_costs_its_own_text_and_tenants_share_nothing(smol):
    cache, text = PieceCache(smol), ""
    for number in range(40):
        turn = smol.trust("<|im_start|>user\n") + f"line {number} " * 400 + smol.trust("<|im_end|>\n")
        text, smol.num_chars = text + turn, 0
        cache.encode(text, b"one", 1 << 20)
        assert smol.num_chars < 2 * len(turn)
    smol.num_chars = 0
    cache.encode(text, b"two", 1 << 20)
    assert smol.num_chars == len(text)


@pytest.mark.slow
def test_a_text_far_over_the_limit_is_given_up_early_whether_or_not_it_is_cached(smol):
    cache, turn = PieceCache(smol), smol.trust("<|im_start|>") + "word " * 1000
    smol.num_chars = 0
    with pytest.raises(TooManyTokens) as caught:
        cache.encode("".join(turn + str(number) for number in range(100)), b"", 2000)
    assert caught.value.is_estimate and caught.value.count == pytest.approx(100_400, rel=0.02)
    assert smol.num_chars == 0
    for _ in range(2):
        with pytest.raises(TooManyTokens) as caught:
            cache.encode(turn * 100, b"", 2000)
        assert (caught.value.count, caught.value.is_estimate) == (100_200, False)
        assert len(cache.encode(turn, b"", 2000)) == 1002
