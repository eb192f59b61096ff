"""What several spellings share: a grid of scales, and the zero points and group indices that go with it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from farspan.kernels.formats.matrix import MXFP8, SCALE_DTYPES, Code, Scale
from farspan.kernels.specs import cdiv
from farspan.model_worker.loading.quantization.schemes import Scheme
from farspan.model_worker.loading.quantization.stored import Check, Module, Part, Shape, StoredMatrix, as_bytes

E8M0_TYPES: tuple[str, ...] = ("U8", "F8_E8M0")
FLOAT_SCALES: dict[str, Scale] = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


@dataclass(frozen=True, slots=True)
class Grid:
    """A module's scales: one for each of its scheme's blocks."""

    module: Module
    scheme: Scheme
    name: str
    shape: Shape  # [..., blocks of outputs, blocks of inputs], however it is stored
    transposed: bool

    def matrix(self, codes: Part, zeros: Part | None = None) -> StoredMatrix:
        """`zeros` gives a tensor of the grid's shape."""
        form = self.scheme.format
        dtype = SCALE_DTYPES[form.scale]

        def scales(stored: Tensor) -> Tensor:
            stored = stored.T if self.transposed else stored
            return self._for_each_row(as_bytes(stored) if form.scale == "e8m0" else stored.to(dtype))

        if not form.group:
            return StoredMatrix(form, codes, row_scales=Part(self.name, scales))
        spread = zeros and replace(zeros, view=lambda stored: self._for_each_row(zeros.view(stored)))
        return StoredMatrix(form, codes, Part(self.name, scales), spread)

    def in_order(self, suffix: str) -> tuple[Check, ...]:
        """The check of a tensor that gives each input's group, if there is one."""
        inputs = self.module.shape[-1]
        group = self.scheme.block[1] or inputs
        return self.module.optional(
            suffix,
            ("I32", "I64"),
            (inputs,),
            lambda stored: torch.equal(stored.long(), torch.arange(inputs) // group),
            f"does not put the inputs in consecutive groups of {group}: it is damaged, or made with desc_act",
        )

    def _for_each_row(self, grid: Tensor) -> Tensor:
        *rows, inputs = self.module.shape
        grid = grid.reshape(self.shape) if grid.numel() > 1 else grid.reshape(()).expand(self.shape)
        if self.scheme.block[0] > 1:
            grid = grid.repeat_interleave(self.scheme.block[0], -2)[..., : rows[-1], :]
        return grid.expand(*rows, cdiv(inputs, self.scheme.format.group or inputs))


def find_grid(module: Module, suffix: str, code: Code, has_zeros: bool = False, transposed: bool = False) -> Grid:
    """Shapes cannot tell a block's size where edge blocks are short, nor a damaged grid from a coarser one.

    So the grid must be one that the config declares for such codes, if it declares any.
    """
    *stack, outputs, inputs = module.shape
    header, is_integer = module.header(suffix), code != "e4m3"
    declared = [it for it in module.config.schemes if it.format.code != "e2m1" and it.format.is_integer == is_integer]
    is_e8m0 = not is_integer and module.dtype(suffix) in E8M0_TYPES
    if is_e8m0 or (declared and all(it.format == MXFP8 for it in declared)):
        dtypes, blocks = E8M0_TYPES, [(1, MXFP8.group), *sorted(it.block for it in declared if it.block[1])]
    else:
        dtypes, blocks = (*FLOAT_SCALES,), sorted({it.block for it in declared if it.format != MXFP8} or {(1, 0)})
        if any(not width for _, width in blocks):  # configs do not always tell a scale a row from one a tensor
            blocks += [(1, 0), (0, 0)]
    if header and header.block:
        blocks = [header.block]
    layouts: dict[Shape, tuple[tuple[int, int], Shape]] = {}
    for block in blocks:
        shape = (*stack, cdiv(outputs, block[0] or outputs), cdiv(inputs, block[1] or inputs))
        spellings = {(0, 0): [(*stack, 1), (*stack,), (1,), ()], (1, 0): [shape[:-1]]}.get(block, [])
        for stored in [shape[::-1]] if transposed else [shape, *spellings]:
            layouts.setdefault(stored, (block, shape))
    name = module.expect(suffix, dtypes, *layouts)
    assert header is not None
    block, shape = layouts[header.shape]
    scheme = Scheme.in_blocks(code, block, FLOAT_SCALES.get(header.dtype, "e8m0"), has_zeros)
    return Grid(module, scheme, name, shape, transposed)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """The 4- or 8-bit numbers in int32 words, along the last axis and from the lowest bits up."""
    pairs = as_bytes(words.clone(memory_format=torch.contiguous_format))
    return pairs if bits == 8 else torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def is_zero(tensor: Tensor) -> bool:
    return not tensor.float().any()


def needs_zeros(module: Module, suffix: str) -> bool:
    """Whether a module has zero points, or lacks those that the config declares."""
    scheme = module.config.scheme_of(module.name)
    return bool(module.header(suffix) or (scheme and scheme.format.has_zeros))
