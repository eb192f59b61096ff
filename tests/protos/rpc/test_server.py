import logging
import tempfile

import grpc

from farspan.rpc.server import Server


async def test_a_send_to_a_caller_that_has_gone_logs_nothing_and_other_failures_do(caplog):
    """gRPC logs the first only if it loses a race, which the soak runs thousands of times."""
    with tempfile.TemporaryDirectory() as sockets:
        server = Server(f"unix:{sockets}/any", "Any", lambda server: None)
        await server.start()
        for error in (grpc.aio.InternalError("Failed execute_batch"), ValueError("ours")):
            logging.getLogger("grpc._cython.cygrpc").error("%s", error, exc_info=error)
        await server.stop()
    assert caplog.messages == ["ours"]
