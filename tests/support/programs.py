"""Programs that some tests need, and that pip does not install."""

import os
import shutil

import pytest

PROGRAMS = ("redis-server", "docker-compose", "curl", "grpcurl")
_OPTIONAL_IN_CI = ("grpcurl",)  # Debian has no package of it


def require(program):
    if shutil.which(program):
        return
    if os.environ.get("CI") and program not in _OPTIONAL_IN_CI:
        pytest.fail(f"{program} is not installed, and CI must run the tests that need it")
    pytest.skip(f"needs {program}")


def report_skipped(terminal):
    for program in PROGRAMS:
        if tests := [
            report for report in terminal.stats.get("skipped", []) if f"needs {program}" in str(report.longrepr)
        ]:
            terminal.section(f"{len(tests)} TESTS DID NOT RUN: install {program}", "!", red=True, bold=True)
            for path in sorted({report.nodeid.partition("::")[0] for report in tests}):
                terminal.line(path)
