"""The log format. A line that is written for a request ends with its request and trace ids."""

import logging

from farspan.common import request_context


class RequestFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request = request_context.current()
        ids = [
            f"{key}={value}" for key, value in (("request", request.request_id), ("trace", request.trace_id)) if value
        ]
        line = super().formatMessage(record)
        return f"{line} [{' '.join(ids)}]" if ids else line


def configure(process_name: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(RequestFormatter(f"%(asctime)s {process_name}: %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("farspan").setLevel(logging.INFO)
