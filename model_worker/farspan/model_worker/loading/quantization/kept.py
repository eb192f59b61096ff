"""Decides the format in which a rank keeps each matrix."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field, replace

from farspan.kernels.formats.matrix import ALIGNMENT, MXFP8, WeightFormat
from farspan.kernels.formats.quantize import ON_LOAD
from farspan.model_worker.layers.base import Formats, Role, TensorTable
from farspan.model_worker.loading.quantization.schemes import QuantizationConfig
from farspan.model_worker.models.decoder import CausalLM

_INT8_VOCABULARY = ("int8", "int4", "nvfp4")  # the head is read in every step, and loses most at 4 bits

_NO_KERNEL = "Not kept quantized, as routers, MTP heads and vision towers run unquantized"
_MIXED_STACK = "Not kept quantized, as a gate and up, or a layer's experts, differ in format"
_PARTIAL_PACK = "Not kept quantized, as an MXFP8 model quantizes attention, an MLP or a mixture only as a whole"
_VOCABULARY = "Not kept quantized, as an MXFP8 model keeps a separate embedding and head unquantized"
_UNALIGNED = f"Not kept quantized, as a rank's inputs are not a multiple of {ALIGNMENT}"


def declared_formats(model: CausalLM, config: QuantizationConfig | None) -> dict[str, WeightFormat]:
    """The formats that the config leads one to expect in the files."""
    matrices = (name for name, entry in model.tensors().items() if entry.role in (Role.MATRIX, Role.EMBEDDING))
    schemes = {name: config.scheme_of(name.removesuffix(".weight")) for name in matrices} if config else {}
    return {name: scheme.format for name, scheme in schemes.items() if scheme}


@dataclass(slots=True)
class KeptFormats:
    """The formats of a model's quantized matrices, and where they are not the stored or the requested ones."""

    formats: dict[str, WeightFormat]
    alignment: int  # for `Shard`
    _stacks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    _changes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def choose(cls, whole: CausalLM, stored: Formats, method: str | None, flag: str | None) -> "KeptFormats":
        """For the whole model. `flag`, which is --quantization, applies to what is not `stored` quantized."""
        table, vocabulary = whole.tensors(), whole.embedding.tensors()
        asked = {name: ON_LOAD[flag] for name, entry in table.items() if entry.pack} if flag else {}
        if flag in _INT8_VOCABULARY:
            asked |= dict.fromkeys(vocabulary, ON_LOAD["int8"])
        kept = cls(asked | dict(stored), ALIGNMENT if asked or stored else 1)
        for name in stored:
            if name not in table or table[name].role not in (Role.MATRIX, Role.EMBEDDING):
                kept._widen(name, _NO_KERNEL)
        if method in (None, "mxfp8") and set(kept.formats.values()) == {MXFP8}:
            kept._keep_whole_packs(table)
        kept._unify_stacks(table)
        return kept

    def fit(self, own: TensorTable) -> None:
        """Adapt to the slices of a rank's table."""
        for stack, inputs in {entry.stack or name: entry.own_shape[-1] for name, entry in own.items()}.items():
            for name in filter(self.formats.get, self._stacks[stack]):
                if inputs % ALIGNMENT:
                    self._widen(name, _UNALIGNED)
                elif self.formats[name].group:
                    self._regroup(name, _usable_group(self.formats[name], inputs))

    def notes(self) -> Iterator[str]:
        for change, names in self._changes.items():
            yield f"{change}: {names[0]}{f' and {len(names) - 1} more' if len(names) > 1 else ''}"

    def identity(self) -> list[str]:
        """For the model's. A bare name stands for MXFP8."""
        described = {form: "" if form == MXFP8 else f" {astuple(form)}" for form in set(self.formats.values())}
        return sorted(name + described[form] for name, form in self.formats.items())

    def _keep_whole_packs(self, table: TensorTable) -> None:
        """The rule for models with no format but MXFP8. It decides their bits, so their stored KV blocks need it."""
        unaligned = {entry.pack for entry in table.values() if entry.pack and entry.shape[-1] % ALIGNMENT}
        partial = {entry.pack for name, entry in table.items() if name not in self.formats}
        for name in list(self.formats):
            if not (pack := table[name].pack):
                self._widen(name, _VOCABULARY)
            elif pack in unaligned | partial:
                self._widen(name, _UNALIGNED if pack in unaligned else _PARTIAL_PACK)
        if unaligned:
            self.alignment = 1

    def _unify_stacks(self, table: TensorTable) -> None:
        for name, entry in table.items():
            self._stacks[entry.stack or name].append(name)
        for names in self._stacks.values():
            if len(forms := set(map(self.formats.get, names))) == 1:
                continue
            differ_only_in_group = len({form and replace(form, group=0) for form in forms}) == 1
            for name in filter(self.formats.get, names):
                if differ_only_in_group:
                    self._regroup(name, math.gcd(*(form.group for form in forms if form)))
                else:
                    self._widen(name, _MIXED_STACK)

    def _widen(self, name: str, reason: str) -> None:
        del self.formats[name]
        self._changes[reason].append(name)

    def _regroup(self, name: str, group: int) -> None:
        if group != (form := self.formats[name]).group:
            self.formats[name] = replace(form, group=group)
            self._changes[f"Kept in groups of {group} inputs, not {form.group}"].append(name)


def _usable_group(form: WeightFormat, inputs: int) -> int:
    """The largest that the back ends take, and that no rank's slice cuts. Slices start at multiples of their length."""
    common = math.gcd(form.group, inputs, MXFP8.group if form.scale == "e8m0" else 0)
    return common if form.is_integer and common % ALIGNMENT == 0 else common & -common
