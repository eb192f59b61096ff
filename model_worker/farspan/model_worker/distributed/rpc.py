"""The followers repeat each call that the leader makes to its executor.

To mirror another call, send it from a method of `MirroredExecutor` and name its handler in `follower.follow`.
Arguments may be JSON values, tensors, sequences of those, and the dataclasses in `_RECORDS`.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from farspan.model_worker.distributed.group import Ranks
from farspan.model_worker.models.decoder import Decoder
from farspan.model_worker.runner.cuda_graphs import Recorder
from farspan.model_worker.runner.executor import DeviceExecutor, StepResult
from farspan.model_worker.runner.input_batch import DeviceStep

_RECORDS: dict[str, Any] = {record.__name__: record for record in (DeviceStep,)}


class MirroredExecutor(DeviceExecutor):
    """The leader's executor. Making one replaces the followers' executors."""

    def __init__(self, ranks: Ranks, decoder: Decoder, num_pages: int, max_num_seqs: int, max_model_len: int) -> None:
        self._ranks = ranks
        send_call(ranks, "open", num_pages, max_num_seqs, max_model_len)
        super().__init__(decoder, num_pages, max_num_seqs, max_model_len)

    def record(self, max_num_tokens: int, recorder: Recorder | None = None) -> None:
        if self.decoder.ops.device.type == "cuda":  # the CPU's collectives are Python, which a tape would skip
            send_call(self._ranks, "record", max_num_tokens)
            super().record(max_num_tokens, recorder)

    def run(self, step: DeviceStep) -> StepResult:
        send_call(self._ranks, "run", step)
        return super().run(step)


def send_call(ranks: Ranks, name: str, *arguments: Any) -> None:
    """A message is a line of JSON, then the bytes of the host's tensors.

    Tensors on a GPU go from device to device, so the host never waits to read a token that was drawn there.
    """
    on_host: list[bytes] = []
    on_device: list[Tensor] = []

    def describe(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return {"record": type(value).__name__, "fields": [getattr(value, field.name) for field in fields(value)]}
        if value.is_cpu:
            on_host.append(value.contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        else:
            on_device.append(value.contiguous())
        return {"tensor": str(value.dtype).removeprefix("torch."), "shape": value.shape, "on_host": value.is_cpu}

    line = json.dumps([name, arguments], default=describe).encode()
    ranks.links.send(b"".join([line, b"\n", *on_host]))
    for tensor in on_device:
        ranks.collectives.broadcast(tensor)


def serve_calls(ranks: Ranks, device: torch.device, handlers: Mapping[str, Callable[..., object]]) -> None:
    """A follower's loop, until the leader sends an empty message."""
    while message := ranks.links.receive()[0]:
        name, arguments = _read_call(message, ranks, device)
        handlers[name](*arguments)


def _read_call(message: bytearray, ranks: Ranks, device: torch.device) -> Any:
    line, _, data = message.partition(b"\n")

    def build(value: dict[str, Any]) -> Any:
        if "record" in value:
            return _RECORDS[value["record"]](*value["fields"])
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
