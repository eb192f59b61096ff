"""Asks the questions of a file in GSM8K's format, and scores the answers.

The prompt and the two ways to find an answer are those of lm-evaluation-harness's `gsm8k` task. Answers are compared as
numbers, where it compares strings.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from farspan.common.errors import StartupError
from farspan.services.bench.config import BenchConfig
from farspan.services.bench.data_files import parse_records
from farspan.services.bench.results import Answer, RequestResult, Score
from farspan.services.bench.targets import Prompt, ServedModel, Target
from farspan.services.bench.workload import Plan, Request, fresh_salt, text_warmups

_MARK = "####"
_THOUSANDS = r"(?:,|\{,\}|\\,)"  # as in 1,000, and LaTeX's two spellings of it
_NUMBER = rf"""
    (?: (?<![\w)]) (?P<minus>[-\u2212]) (?:\\?\$)? )?  # after a digit or a bracket, it is a subtraction
    (?P<digits> (?: \d{{1,3}} (?:{_THOUSANDS}\d{{3}})+ (?!\d) | \d+ ) (?:\.\d+)? | (?<![\w.]) \.\d+ )
"""
_ANY_NUMBER = re.compile(_NUMBER, re.VERBOSE)
_MARKED_NUMBER = re.compile(rf"{re.escape(_MARK)} [ \t]* (?:\\?\$)? {_NUMBER}", re.VERBOSE)
_LONE_NUMBER = re.compile(rf"\+? \$? {_NUMBER} [.%]?", re.VERBOSE)


def strict_answer(text: str) -> Decimal | None:
    """The first number that directly follows ####."""
    return _value(_MARKED_NUMBER.search(text))


def flexible_answer(text: str) -> Decimal | None:
    """The last number anywhere."""
    return _value(next(reversed(list(_ANY_NUMBER.finditer(text))), None))


def _value(match: re.Match[str] | None) -> Decimal | None:
    return Decimal("-" * bool(match["minus"]) + re.sub(_THOUSANDS, "", match["digits"])) if match else None


@dataclass(frozen=True, slots=True)
class _Problem:
    line: int
    question: str
    solution: str  # ends with #### and the number
    number: Decimal

    @property
    def key(self) -> str:
        return " ".join(self.question.casefold().split())

    @property
    def prompt(self) -> str:
        return f"Question: {self.question}\nAnswer:"


class Gsm8k:
    def __init__(self, config: BenchConfig) -> None:
        self._config, self._path = config, config.required_path()
        problems = _read_problems(self._path)
        self._left_out = {}
        if config.shots_path:
            self._problems = problems[: config.num_prompts]
            asked = {problem.key for problem in self._problems}
            others = [it for it in _read_problems(config.shots_path.expanduser()) if it.key not in asked]
            self._shots = others[: config.num_shots]
            if len(self._shots) < config.num_shots:
                raise StartupError(
                    f"--num-shots is {config.num_shots}, "
                    f"but {config.shots_path} has {len(others)} questions that are not among those to score"
                )
            return
        self._shots = problems[::-1][: config.num_shots][::-1]
        shown = {shot.key for shot in self._shots}
        self._problems = [problem for problem in problems if problem.key not in shown][: config.num_prompts]
        if not self._problems:
            raise StartupError(
                f"{self._path} has no question left to score beside {config.num_shots} examples: "
                "lower --num-shots, or give --shots-path"
            )
        if shown and len(self._problems) < (config.num_prompts or len(problems)):
            self._left_out["questions that serve as examples"] = [it.line for it in problems if it.key in shown]

    async def plan(self, target: Target, model: ServedModel) -> Plan:
        config = self._config
        options: dict[str, Any] = {"max_tokens": config.max_tokens, **fresh_salt()}
        if not config.use_chat_completions:  # a plain completion goes on to make up the next question
            options["stop"] = ["Question:"]
        requests = [Request(self._prompt(it), options, f"{self._path}, line {it.line}") for it in self._problems]

        def score(replies: Mapping[Request, RequestResult]) -> Score:
            return self._score([replies.get(request) for request in requests])

        warmups = text_warmups(config.num_warmups, config.use_chat_completions)
        return Plan(warmups, [[request] for request in requests], self._left_out, score)

    def _prompt(self, problem: _Problem) -> Prompt:
        if not self._config.use_chat_completions:
            return "".join(f"{shot.prompt} {shot.solution}\n\n" for shot in self._shots) + problem.prompt
        turns = [turn for shot in self._shots for turn in (("user", shot.prompt), ("assistant", shot.solution))]
        return [{"role": role, "content": text} for role, text in (*turns, ("user", problem.prompt))]

    def _score(self, replies: Sequence[RequestResult | None]) -> Score:
        answers = []
        for problem, reply in zip(self._problems, replies, strict=True):
            text = reply.text if reply else ""
            matches = strict_answer(text) == problem.number, flexible_answer(text) == problem.number
            answers.append(Answer(problem.line, f"{problem.number:f}", text if reply else None, *matches))
        return Score(
            questions=len(answers),
            shots=len(self._shots),
            strict_match=sum(answer.strict_match for answer in answers) / len(answers),
            flexible_match=sum(answer.flexible_match for answer in answers) / len(answers),
            cut_off=sum(reply.is_cut_off for reply in replies if reply),
            answers=answers,
        )


def _read_problems(path: Path) -> list[_Problem]:
    if not (problems := parse_records(path, _problem)):
        raise StartupError(f"{path} has no questions")
    return problems


def _problem(line: int, record: Any) -> _Problem:
    if not isinstance(record, dict):
        raise ValueError('expected an object with "question" and "answer"')
    question, answer = record.get("question"), record.get("answer")
    if not isinstance(question, str) or not question.strip():
        raise ValueError('"question" is missing, empty or not a string')
    if type(answer) in (int, float):
        answer = f"{Decimal(str(answer)):f}"
    if not isinstance(answer, str):
        raise ValueError('"answer" is missing, or neither a string nor a number')
    solution = answer.strip()
    _, mark, ending = solution.rpartition(_MARK)
    if (number := _value(_LONE_NUMBER.fullmatch(ending.strip()))) is None:
        raise ValueError(f'"answer" must end with {_MARK} and a number such as 1,250.5, not with {solution[-40:]!r}')
    return _Problem(line, question.strip(), solution if mark else f"{_MARK} {solution}", number)
