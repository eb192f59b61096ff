"""The instructions that add the products of 16-bit or 8-bit integers to 32-bit lanes."""

import functools
import operator

from llvmlite import ir

from farspan.kernels.cpu.runtime.emitter import I8, I16, Emitter, Value, Variable


def add_pair_products(e: Emitter, sums: list[Variable], columns: list[Value], pair: Value) -> None:
    """Add both products of each lane's int16 pairs to its sum."""
    shorts = ir.VectorType(I16, 2 * e.isa.lanes)
    if e.isa.emulated:
        for total, column in zip(sums, columns, strict=True):
            for shift in (0, 16):
                total.value += (column << shift).signed_shift(16) * (pair << shift).signed_shift(16)
        return
    if "avx512vnni" in e.isa.features:
        for total, column in zip(sums, columns, strict=True):
            total.value = e.assemble("vpdpwssd", total.value, column, pair)
        return
    # The products, then their additions: no other order keeps AVX2's multipliers as busy, or fits its registers.
    multiply = functools.partial(e.call, "llvm.x86.avx2.pmadd.wd", e.words)
    products = [e.pinned(multiply(column.bits_as(shorts), pair.bits_as(shorts))) for column in columns]
    for total, product in zip(sums, products, strict=True):
        total.value = e.pinned(total.value + product)


def add_byte_products(e: Emitter, total: Value, unsigned: Value, signed: Value, narrow: bool) -> Value:
    """Add each lane's four products to it, with `vpdpbusd`. If `narrow`, add two to each half, with `vpmaddubsw`."""
    if narrow:
        shorts, octets = ir.VectorType(I16, 2 * e.isa.lanes), ir.VectorType(I8, 4 * e.isa.lanes)
        name = "llvm.x86.avx2.pmadd.ub.sw" if e.isa.lanes == 8 else "llvm.x86.avx512.pmaddubs.w.512"
        products = e.call(name, shorts, unsigned.bits_as(octets), signed.bits_as(octets))
        return (total.bits_as(shorts) + products).bits_as(e.words)
    return e.assemble("vpdpbusd", total, unsigned, signed)


def emulate_byte_products(total: Value, unsigned: Value, signed: Value) -> Value:
    """`vpdpbusd` in code that runs anywhere."""
    each = ((signed << shift).signed_shift(24) * (unsigned << shift >> 24) for shift in range(0, 32, 8))
    return functools.reduce(operator.add, each, total)


def joined_halves(e: Emitter, sums: Value) -> Value:
    """The sum of each lane's two narrow sums, on AVX2."""
    halves = sums.bits_as(ir.VectorType(I16, 2 * e.isa.lanes))
    return e.call("llvm.x86.avx2.pmadd.wd", e.words, halves, halves.like(1))
