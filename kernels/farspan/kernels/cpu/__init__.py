"""What the CPU kernels share: threads, memory, and the two ways in which machine code is made.

Drivers are Numba functions that cut an op into tasks. They are the same for every instruction set and data type, and
call vector routines, which are emitted as LLVM IR for one of each.
"""
