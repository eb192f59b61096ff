import json
import re
from decimal import Decimal

import pytest

from farspan.common.errors import StartupError
from farspan.services.bench import BenchConfig, run_benchmark
from farspan.services.bench.gsm8k import flexible_answer, strict_answer
from tests.support.byte_tokenizer import END
from tests.support.prompts import prompt_text
from tests.support.scripted import FAIL


def problem(name, answer):
    return {"question": f"{name}?", "answer": answer}


@pytest.mark.parametrize(
    ("text", "strict", "flexible"),
    [
        ("3 + 4 = <<3+4=7>>7\n#### 7", "7", "7"),
        ("#### 7\nOr 8.\n#### 9", "7", "9"),
        ("She has 18.", None, "18"),
        ("####1,234,567.", "1234567", "1234567"),
        ("#### $1,250.50", "1250.5", "1250.5"),
        ("#### -$5", "-5", "-5"),
        ("#### $-5", "-5", "-5"),
        ("#### \u22125", "-5", "-5"),
        ("#### .5", "0.5", "0.5"),
        ("It is 10-3", None, "3"),
        ("It is (4+6)-3", None, "3"),
        ("- 3 pears", None, "3"),
        ("They are 1,2,3", None, "3"),
        ("Years 1,2000", None, "2000"),
        ("It ends.5 remain...", None, "5"),
        (r"$$\boxed{\$12{,}000}$$", None, "12000"),
        ("#### Step 1\n40%", None, "40"),
        ("#### \nno number, $.", None, None),
    ],
)
def test_answers_are_found(text, strict, flexible):
    assert (strict_answer(text), flexible_answer(text)) == tuple(it and Decimal(it) for it in (strict, flexible))


async def test_every_question_counts_whatever_became_of_it(bench, stack):
    replies = {
        "both": [*b" #### $1000.00\n\nQuestion: 5"],
        "loose": [*b" It is -2.5.", END],
        "marked": [*b" #### 3 in 2 days", END],
        "wrong": [*b" #### -4", END],
        "endless": [*b"x" * 99],
        "failed": [*b" #### 6", FAIL],
    }
    stack.worker.script = lambda request: replies[re.findall(r"(\w+)\?", prompt_text(request))[-1]]
    expected = ["Sum it.\n#### 1,000", -2.5, "3", "#### 4", "#### 5", "#### 6"]
    records = [*map(problem, replies, expected), problem("shot", 7), problem("half \ud83d", "So.\n#### 8")]
    result = await bench("gsm8k", records, num_shots=2, max_tokens=50, max_concurrency=3)

    shots = "Question: shot?\nAnswer: #### 7\n\nQuestion: half \ufffd?\nAnswer: So.\n#### 8\n\n"
    assert set(map(prompt_text, stack.worker.requests)) == {f"{shots}Question: {it}?\nAnswer:" for it in replies}
    score = result.score
    matches = [(it.strict_match, it.flexible_match) for it in score.answers]
    assert matches == [(True, True), (False, True), (True, False), *[(False, False)] * 3]
    assert (score.questions, score.strict_match, score.flexible_match, score.cut_off) == (6, 2 / 6, 2 / 6, 1)
    assert (score.answers[0].expected, score.answers[5].reply, score.answers[5].line) == ("1000", None, 6)
    assert len(result.errors) == 1 and "line 6: " in result.errors[0]
    assert list(result.left_out.values()) == [[7, 8]]


async def test_no_scored_question_is_an_example(bench, stack, tmp_path):
    stack.worker.script = [*b"1", END]
    (tmp_path / "shots").write_text(json.dumps([problem(" A", 1), problem("x", 2), problem("y", 3)]))
    await bench("gsm8k", [problem("a", 1)], num_shots=1, shots_path=tmp_path / "shots", use_chat_completions=True)
    (request,) = stack.worker.requests
    turns = "user:Question: x?Answer:||assistant:#### 2||user:Question: a?Answer:||assistant:"
    assert prompt_text(request).replace("\n", "").endswith(turns)
    with pytest.raises(StartupError, match="has 2 questions that are not among those to score"):
        await bench("gsm8k", [problem("a", 1)], num_shots=3, shots_path=tmp_path / "shots")

    result = await bench("gsm8k", [problem("twice", 1), problem("b", 1), problem("twice", 1)], num_shots=1)
    assert [answer.line for answer in result.score.answers] == [2]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ("a", 'line 2: expected an object with "question"'),
        ({"question": None, "answer": "1"}, 'line 2: "question" is missing'),
        (problem("a", None), 'line 2: "answer" is missing'),
        (problem("a", True), 'line 2: "answer" is missing'),
        (problem("a", "It is 4."), 'line 2: "answer" must end with #### and a number'),
        (problem("a", "#### 1,5"), "not with '#### 1,5'"),
        (problem("a", "#### 3/4"), "not with '#### 3/4'"),
        (problem("a", 1), "no question left to score beside 5 examples"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_sent(tmp_path, record, words):
    (tmp_path / "data").write_text(f"{json.dumps(problem('b', 1))}\n{json.dumps(record)}")
    with pytest.raises(StartupError) as caught:
        run_benchmark(BenchConfig("no server", dataset_name="gsm8k", dataset_path=tmp_path / "data"))
    assert words in str(caught.value)
