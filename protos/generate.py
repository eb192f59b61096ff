"""Regenerate the Python modules and stubs from the .proto files, or with --check, fail if they are stale."""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PACKAGE = Path("farspan/protos/v1")


def generate() -> dict[str, str]:
    """The text of each generated file, by name."""
    sources = sorted(path.relative_to(ROOT) for path in (ROOT / PACKAGE).glob("*.proto"))
    with_services = [path for path in sources if "\nservice " in (ROOT / path).read_text()]
    env = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ.get("PATH", "")}
    with tempfile.TemporaryDirectory() as out:
        for outputs, inputs in (
            ([f"--python_out={out}", f"--mypy_out=quiet:{out}"], sources),
            ([f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}"], with_services),
        ):
            command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *map(str, inputs)]
            subprocess.run(command, cwd=ROOT, env=env, check=True)
        return {path.name: path.read_text() for path in (out / PACKAGE).iterdir()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and fail if anything would change")
    check = parser.parse_args().check
    fresh = generate()
    present = {path.name: path.read_text() for path in (ROOT / PACKAGE).glob("*_pb2*.py*")}
    stale = sorted(name for name in fresh.keys() | present.keys() if fresh.get(name) != present.get(name))
    if check and stale:
        sys.exit(f"stale generated code ({', '.join(stale)}): run python protos/generate.py")
    for name in stale:
        if name in fresh:
            (ROOT / PACKAGE / name).write_text(fresh[name])
        else:
            (ROOT / PACKAGE / name).unlink()


if __name__ == "__main__":
    main()
