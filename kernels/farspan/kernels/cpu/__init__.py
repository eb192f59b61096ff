"""The CPU back end, which compiles itself to machine code.

Drivers are Numba functions that cut an op into tasks. They are the same for every instruction set and data type, and
call vector routines, which are emitted as LLVM IR for one of each.
"""
