"""Programs that some tests need, and that pip does not install."""

import os
import shutil

import pytest

PROGRAMS = ("redis-server", "docker-compose", "curl", "grpcurl", "ip", "chromium")
_OPTIONAL_IN_CI = ("grpcurl",)  # Debian has no package of it


def require(program):
    if shutil.which(program):
        return
    if os.environ.get("CI") and program not in _OPTIONAL_IN_CI:
        pytest.fail(f"{program} is not installed, and CI must run the tests that need it")
    pytest.skip(f"needs {program}")


def report_skipped(terminal):
    remedies = {program: f"install {program}" for program in PROGRAMS}
    remedies["network namespaces"] = "they make network namespaces, which needs root"
    for need, remedy in remedies.items():
        if tests := [report for report in terminal.stats.get("skipped", []) if f"needs {need}" in str(report.longrepr)]:
            terminal.section(f"{len(tests)} TESTS DID NOT RUN: {remedy}", "!", red=True, bold=True)
            for path in sorted({report.nodeid.partition("::")[0] for report in tests}):
                terminal.line(path)
