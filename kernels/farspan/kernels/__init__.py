"""The ops that models are made of, each as a torch reference, a CPU kernel and a Triton kernel.

`interface.Ops` is the contract and `backends.load_backend` picks an implementation of it.
"""
