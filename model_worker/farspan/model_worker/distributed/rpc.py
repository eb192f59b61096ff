"""Calls that the leader makes on its own rank's worker, and that every follower repeats on its own.

A message is a line of JSON, then the bytes of the host's tensors. Tensors on a GPU go from device to device, so the
host never waits to read a token that was sampled there.
"""

import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch
from torch import Tensor

from farspan.model_worker.distributed.group import Ranks


class HasRanks(Protocol):
    ranks: Ranks | None


Worker = TypeVar("Worker", bound=HasRanks)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def on_every_rank(
    method: Callable[Concatenate[Worker, Arguments], Result],
) -> Callable[Concatenate[Worker, Arguments], Result]:
    """Decorates a method whose arguments are JSON values, bytes, tensors, or sequences or dataclasses of those."""

    @functools.wraps(method)
    def call(worker: Worker, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if worker.ranks is not None and worker.ranks.placement.leads:
            _send(worker.ranks, [method.__name__, args, kwargs])
        return method(worker, *args, **kwargs)

    return call


def serve_calls(worker: HasRanks, device: torch.device, records: Iterable[type]) -> None:
    """A follower's loop, until the leader sends an empty message. `records` are the dataclasses that may arrive."""
    ranks, by_name = worker.ranks, {record.__name__: record for record in records}
    assert ranks is not None
    while message := ranks.links.receive()[0]:
        name, args, kwargs = _read(message, ranks, device, by_name)
        getattr(worker, name)(*args, **kwargs)


def _send(ranks: Ranks, call: Any) -> None:
    on_host: list[bytes] = []
    on_device: list[Tensor] = []

    def describe(value: Any) -> Any:
        if isinstance(value, bytes):
            return {"hex": value.hex()}
        if not isinstance(value, Tensor):
            return {"record": type(value).__name__, "fields": [getattr(value, field.name) for field in fields(value)]}
        if value.is_cpu:
            on_host.append(value.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        else:
            on_device.append(value.contiguous())
        return {"tensor": str(value.dtype).removeprefix("torch."), "shape": value.shape, "on_host": value.is_cpu}

    line = json.dumps(call, default=describe).encode()
    ranks.links.send(b"".join([line, b"\n", *on_host]))
    for tensor in on_device:
        ranks.collectives.broadcast(tensor)


def _read(message: bytearray, ranks: Ranks, device: torch.device, records: dict[str, type]) -> Any:
    line, _, data = message.partition(b"\n")

    def build(value: dict[str, Any]) -> Any:
        if "hex" in value:
            return bytes.fromhex(value["hex"])
        if "record" in value:
            return records[value["record"]](*value["fields"])
        if "tensor" not in value:
            return value
        dtype = getattr(torch, value["tensor"])
        tensor = torch.empty(value["shape"], dtype=dtype, device="cpu" if value["on_host"] else device)
        if value["on_host"]:
            tensor.view(-1).view(torch.uint8).numpy().data[:] = memoryview(data)[: tensor.nbytes]
            del data[: tensor.nbytes]
        else:
            ranks.collectives.broadcast(tensor)
        return tensor

    return json.loads(line, object_hook=build)
