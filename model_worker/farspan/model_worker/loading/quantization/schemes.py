"""What a checkpoint's config says of its quantization, whichever tool wrote it."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from farspan.common.errors import StartupError
from farspan.kernels.formats.matrix import Code, Scale, WeightFormat
from farspan.model_worker.models.hf_config import ConfigFile

WHOLE_ROW_GROUP = 128  # a zero point for a whole row is repeated for groups of this size


@dataclass(frozen=True, slots=True)
class Scheme:
    """A format that a config declares, and the weights that share one of its scales in the files."""

    format: WeightFormat
    block: tuple[int, int]  # outputs and inputs; 0 stands for all of them

    @staticmethod
    def of(form: WeightFormat) -> "Scheme":
        return Scheme(form, (1, form.group))

    @staticmethod
    def in_blocks(code: Code, block: tuple[int, int], scale: Scale = "float32", has_zeros: bool = False) -> "Scheme":
        if not block[1] and not has_zeros:
            return Scheme(WeightFormat(code, has_row_scales=True), block)
        scale = "float32" if (code, scale) == ("e4m3", "float16") else scale
        return Scheme(WeightFormat(code, block[1] or WHOLE_ROW_GROUP, scale, has_zeros), block)


Rule = tuple[Callable[[str], object], Scheme | None]
"""A test of a module's name, and the scheme of those that pass it. None leaves them unquantized."""


@dataclass(frozen=True, slots=True)
class QuantizationConfig:
    """It predicts formats before there are any weights. Once there are, a module's own tensors decide."""

    method: str
    rules: Sequence[Rule]  # the first that matches counts
    scale_name: str = "weight_scale"  # for the message about one that is missing
    zero_offset: int = 0  # what GPTQ's zero points lack
    schemes: frozenset[Scheme] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "schemes", frozenset(scheme for _, scheme in self.rules if scheme))

    def scheme_of(self, module: str) -> Scheme | None:
        return next((scheme for matches, scheme in self.rules if matches(module)), None)


class Modules:
    """A config's list of modules: names, globs or `re:` patterns.

    A name may be any run of a module's dotted parts, since lists leave out prefixes and name whole sub-trees.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._names: set[tuple[str, ...]] = set()
        self._patterns: list[re.Pattern[str]] = []
        globs = []
        for entry in entries:
            if entry.startswith("re:"):
                try:
                    self._patterns.append(re.compile(entry[3:]))
                except re.error as error:
                    raise StartupError(f"the quantization config's pattern {entry!r} is not valid: {error}") from None
            elif "*" in entry:
                globs += [fnmatch.translate(entry), fnmatch.translate(f"{entry}.*")]
            else:
                self._names.add(tuple(entry.split(".")))
        if globs:
            self._patterns.append(re.compile(rf"(?:.*\.)?(?:{'|'.join(globs)})"))
        self._lengths = {len(name) for name in self._names}

    def __call__(self, module: str) -> bool:
        parts = tuple(module.split("."))
        runs = (parts[start : start + length] for length in self._lengths for start in range(len(parts) - length + 1))
        return not self._names.isdisjoint(runs) or any(pattern.match(module) for pattern in self._patterns)


HEAD, EMBEDDING = Modules(["lm_head"]), Modules(["embed_tokens"])
ROUTED_EXPERTS = Modules(["experts", "input_linear", "output_linear"])


def is_linear(module: str) -> bool:
    return not EMBEDDING(module)


def names_in(config: ConfigFile, *keys: str) -> list[str]:
    for key in keys:
        if not isinstance(names := config.get(key, []), list) or not all(isinstance(it, str) for it in names):
            config.refuse(key, "it must be a list of module names")
    return [name for key in keys for name in config.get(key, [])]


def rules_by_name(schemes: Mapping[str, Scheme | None]) -> list[Rule]:
    """One rule for each scheme, however many modules have it."""
    return [(Modules(name for name in schemes if schemes[name] == it), it) for it in dict.fromkeys(schemes.values())]


def group_size(config: ConfigFile, key: str, default: int | None = None, unit: int = 16) -> int:
    """0 for a whole row, which configs write as -1."""
    size = config.integer(key, default, minimum=-1)
    if size == 0 or (size > 0 and size % unit):
        config.refuse(key, f"only -1 and multiples of {unit} are supported")
    return max(size, 0)


def block_size(config: ConfigFile, key: str, unit: int = 32) -> tuple[int, int]:
    block = config.get(key)
    if not isinstance(block, list) or len(block) != 2 or not all(type(it) is int and it > 0 for it in block):
        config.refuse(key, "it must be two positive integers")
    if block[1] % unit:
        config.refuse(key, f"only blocks that are a multiple of {unit} inputs wide are supported")
    return block[0], block[1]
