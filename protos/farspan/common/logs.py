"""The log's two formats, text and JSON. A line that is written for a request has its request and trace ids."""

import json
import logging
import os
from datetime import UTC, datetime

from farspan.common import request_context

LEVELS = ("debug", "info", "warning", "error", "critical")
FORMATS = ("text", "json")

_FORMAT_VARIABLE = "_FARSPAN_LOG_FORMAT"  # for the processes that a service starts


class RequestFormatter(logging.Formatter):
    """The text format, in which the ids end the line."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        request = request_context.current()
        ids = [
            f"{key}={value}" for key, value in (("request", request.request_id), ("trace", request.trace_id)) if value
        ]
        line = super().formatMessage(record)
        return f"{line} [{' '.join(ids)}]" if ids else line


class JsonFormatter(logging.Formatter):
    """One JSON object a line. A call adds keys to it with `extra={"fields": {...}}`."""

    def __init__(self, process_name: str) -> None:
        super().__init__()
        self._process_name = process_name

    def format(self, record: logging.LogRecord) -> str:
        request = request_context.current()
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._process_name,
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request.request_id or None,
            "trace_id": request.trace_id or None,
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
            **getattr(record, "fields", {}),
        }
        return json.dumps({key: value for key, value in line.items() if value is not None}, default=str)


def configure(process_name: str, level: str = "info", log_format: str | None = None) -> None:
    """Send this process's log to stderr. With no `log_format`, it is that of the process that started this one."""
    log_format = os.environ[_FORMAT_VARIABLE] = log_format or os.environ.get(_FORMAT_VARIABLE, "text")
    handler = logging.StreamHandler()
    if log_format == "json":
        handler.setFormatter(JsonFormatter(process_name))
        logging.captureWarnings(True)
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    else:
        layout = f"%(asctime)s %(levelname)s {process_name}: %(message)s"
        handler.setFormatter(RequestFormatter(layout, "%Y-%m-%d %H:%M:%S"))
    number = logging.getLevelNamesMapping()[level.upper()]
    # Below warnings, other libraries' lines may quote URLs and headers.
    logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING))
    logging.getLogger("farspan").setLevel(number)
