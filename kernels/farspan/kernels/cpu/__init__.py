"""The CPU back end, compiled just in time.

*Drivers* are Numba functions that split an op into tasks. They are the same for every instruction set and data type.
They call *routines*: vector code that is emitted as LLVM IR for each instruction set and data type.
"""
