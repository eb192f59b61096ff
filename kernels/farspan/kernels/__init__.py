"""The ops that models are made of, in three back ends: `reference` (plain torch), `cpu` and `triton`.

`interface.Ops` is the contract and `backend.load_backend` picks an implementation of it.
"""
