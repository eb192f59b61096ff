"""The refusal of a grammar."""


class GrammarError(ValueError):
    """A grammar that is refused. `source` is the request field at fault, and `problem` is worded to follow it."""

    def __init__(self, source: str, problem: str) -> None:
        super().__init__(f"{source} {problem}")
        self.source = source
        self.problem = problem
