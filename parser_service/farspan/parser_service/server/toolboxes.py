"""Parses tool schemas once for all the open streams that share them, on a thread if they are large."""

from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import sha256
from weakref import WeakValueDictionary

from farspan.common import limits
from farspan.common.json_text import read_json_text
from farspan.parser_service.engine.schema import Toolbox
from farspan.protos.v1.parser_pb2 import ParseSettings
from farspan.rpc.errors import RequestError, check_limit, refusal

_LONG_SETTINGS_BYTES = 32 << 10  # reading this much holds up the other streams for some milliseconds


class Toolboxes:
    def __init__(self) -> None:
        self._in_use: WeakValueDictionary[bytes, Future[Toolbox]] = WeakValueDictionary()
        self._executor = ThreadPoolExecutor(1, "tools")

    def read(self, settings: ParseSettings) -> Future[Toolbox]:
        """The parsed tools of `settings`. The future fails with `RequestError` for a bad schema."""
        data = settings.SerializeToString()
        if (found := self._in_use.get(key := sha256(data).digest())) is not None:
            return found
        if len(data) > _LONG_SETTINGS_BYTES:
            found = self._executor.submit(_toolbox, settings)
        else:
            found = Future()
            try:
                found.set_result(_toolbox(settings))
            except RequestError as error:
                found.set_exception(error)
        self._in_use[key] = found
        return found


def _toolbox(settings: ParseSettings) -> Toolbox:
    check_limit("tools", len(settings.tools), limits.TOOLS)
    functions = []
    for tool in settings.tools:
        name = f"tool {tool.name[:200]!r}"
        try:
            parameters = read_json_text(tool.parameters_json) if tool.parameters_json.strip() else None
        except ValueError as error:
            raise refusal(name, error, "has parameters that cannot be read as JSON: ") from None
        functions.append({"name": tool.name, "parameters": parameters, "strict": tool.strict})
    try:
        return Toolbox(functions)
    except ValueError as error:
        raise refusal("tools", error, "cannot be used: ") from None
