import json
import re
import subprocess
import sys
from datetime import datetime

import pytest

from tests.support.server import FARSPAN, clean_env

SCRIPT = """
import logging, sys
from farspan.common import logs, request_context

logs.configure("gateway", *sys.argv[1:])
logger = logging.getLogger("farspan.test")
logger.info("routine")
logging.getLogger("library").info("chatter")
with request_context.bound(request_context.RequestContext("turn-17")):
    logger.error("two\\nlines", exc_info=KeyError("cause"), extra={"fields": {"status": "400"}})
"""


def logged(*settings):
    return subprocess.run([sys.executable, "-c", SCRIPT, *settings], capture_output=True, text=True, check=True).stderr


def test_a_line_of_text_has_its_time_and_level_and_the_level_filters():
    assert re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d INFO gateway: routine\n", text := logged("debug", "text"))
    assert "chatter" not in text and "lines [request=turn-17]" in text
    assert "routine" not in (text := logged("warning", "text")) and "ERROR gateway: two" in text


def test_a_record_is_one_line_of_json_with_its_traceback():
    routine, failure = map(json.loads, logged("info", "json").splitlines())
    assert datetime.fromisoformat(routine.pop("time")).tzinfo
    assert routine == {"level": "info", "service": "gateway", "logger": "farspan.test", "message": "routine"}
    assert (failure["message"], failure["request_id"], failure["status"]) == ("two\nlines", "turn-17", "400")
    assert "KeyError" in failure["exception"]


@pytest.mark.slow
def test_a_service_says_where_it_listens_and_that_it_has_stopped():
    argv = [*FARSPAN, "parser", "--listen=127.0.0.1:0", "--log-format=json"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True, env=clean_env()) as process:
        try:
            assert re.fullmatch(r"listening on 127\.0\.0\.1:[1-9]\d+", json.loads(process.stderr.readline())["message"])
        finally:
            process.terminate()
        assert [json.loads(line)["message"] for line in process.stderr] == ["stopped"]
