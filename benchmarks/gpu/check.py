"""Test and measure the GPU back end, in parts: `make gpu-check`. It needs no network or installed package of ours.

Each part runs in processes of its own, is stopped at its time limit, and leaves a result file.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.gpu.parts import PARTS, Part
from benchmarks.gpu.sizes import REHEARSAL_VARIABLE

ROOT = Path(__file__).parents[2]
MODEL_VARIABLE = "GPU_CHECK_MODEL"

_NO_TESTS = 5  # pytest's exit status
_DESCRIBE = """
import json, torch, triton
from farspan.kernels.backend import resolve_device
card = torch.cuda.get_device_name(resolve_device("cuda"))
versions = {"torch": torch.__version__, "triton": triton.__version__}
print(json.dumps({"card": card, "cards": torch.cuda.device_count(), **versions}))
"""


def commands(part: Part, scratch: Path) -> list[list[str]]:
    """Most of the time goes to compiling, so tests run in parallel, except for those that need the card's memory."""
    if part.table:
        return [["benchmarks.gpu.tables", part.table, f"--log={scratch}/rows.jsonl"]]
    workers = [f"-n{min(14, len(os.sched_getaffinity(0)))}", "--dist=worksteal"]
    pytest = ["pytest", "-q", "--tb=short", "--disable-warnings", "-pno:cacheprovider", *part.tests]
    shared = [*pytest, "-m(gpu or triton) and not cross_compile and not whole_gpu", f"--junitxml={scratch}/shared.xml"]
    shared += workers if importlib.util.find_spec("xdist") else []
    return [shared, [*pytest, "-mwhole_gpu", f"--junitxml={scratch}/whole.xml"]]


def run_until(command: list[str], environment: dict[str, str], deadline: float | None) -> int | None:
    """Its exit status, or None if it was stopped. An interrupted pytest still reports what it has done."""
    with subprocess.Popen([sys.executable, "-m", *command], cwd=ROOT, env=environment, process_group=0) as process:
        try:
            return process.wait(deadline and deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT)
                try:
                    process.wait(10)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)


def read_results(scratch: Path) -> dict[str, Any]:
    counts, failures = Counter(passed=0, failed=0, skipped=0), dict[str, str | None]()
    for case in (case for path in scratch.glob("*.xml") for case in ElementTree.parse(path).iter("testcase")):
        faults = [*case.iter("failure"), *case.iter("error")]
        if case.get("name"):  # an interrupted test has none
            counts["failed" if faults else "passed" if case.find("skipped") is None else "skipped"] += 1
            failures |= {f"{case.get('classname')}::{case.get('name')}": it.get("message") for it in faults}
    rows = [json.loads(line) for path in scratch.glob("*.jsonl") for line in path.read_text().splitlines()]
    return {"tests": counts, "failures": failures, "rows": rows}


def run_part(part: Part, environment: dict[str, str], limit_s: float) -> dict[str, Any]:
    if part.needs and not importlib.util.find_spec(part.needs):
        return {"outcome": "skipped", "reason": "it needs the packages of `make setup`", "seconds": 0}
    start = time.monotonic()
    deadline, statuses = start + limit_s if limit_s else None, list[int | None]()
    with tempfile.TemporaryDirectory() as scratch:
        for command in commands(part, Path(scratch)):
            statuses += [] if None in statuses else [run_until(command, environment, deadline)]
        results = read_results(Path(scratch))
    has_passed = set(statuses) <= {0, _NO_TESTS} and bool(results["tests"]["passed"] or results["rows"])
    outcome = "passed" if has_passed else "TIMED OUT" if None in statuses else "FAILED"
    return {"outcome": outcome, "seconds": round(time.monotonic() - start), **results}


def environment_of(part: Part, args: argparse.Namespace) -> dict[str, str]:
    environment = dict(os.environ) | ({} if part.table else {"OMP_NUM_THREADS": "1"})
    if args.model:
        environment[MODEL_VARIABLE] = str(args.model.resolve())
    if args.rehearse:
        paths = [ROOT / "tests/support/simulated_gpu/site", ROOT, *sys.path]
        environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        environment[REHEARSAL_VARIABLE] = "interpreter" if part.interprets else "cpu"
    return environment


def current_commit() -> str:
    status, commit = subprocess.getstatusoutput("git describe --always --dirty --exclude='*'")
    return "unknown" if status else commit


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("--part", nargs="+", action="extend", choices=PARTS, help="unset runs them all, in order")
    parser.add_argument("--only", choices=["tests", "benchmarks"], help="the parts of one kind")
    parser.add_argument("--model", type=Path, help="for `weights`: a model's folder; unset trains a small one")
    parser.add_argument("--output", type=Path, default=ROOT / "gpu-check", help="the folder for the result files")
    parser.add_argument("--commit", default=current_commit(), help="for the result files, if git cannot tell")
    parser.add_argument("--time-limit", type=float, help="seconds for each part, in place of its own; 0 is none")
    parser.add_argument("--rehearse", action="store_true", help="run on a simulated GPU, which needs no card")
    args = parser.parse_args()
    if args.model and not (args.model / "config.json").is_file():
        parser.error(f"--model {args.model} is not a folder with a config.json")
    return args


def main() -> None:
    args, summary = parse_arguments(), []
    names = [it for it in args.part or PARTS if args.only in (None, "benchmarks" if PARTS[it].table else "tests")]
    probe = [sys.executable, "-c", _DESCRIBE]
    described = subprocess.run(probe, env=environment_of(PARTS["smoke"], args), capture_output=True, text=True)
    if described.returncode:
        sys.exit(f"gpu-check: {described.stderr.strip().splitlines()[-1]}")
    machine = json.loads(described.stdout) | {"commit": args.commit}
    args.output.mkdir(parents=True, exist_ok=True)
    for name in names:
        print(f"\n== {name}", flush=True)
        part = PARTS[name]
        limit_s = args.time_limit if args.time_limit is not None else 0 if args.rehearse else part.limit_s
        result = {"part": name, **machine, **run_part(part, environment_of(part, args), limit_s)}
        path = args.output / f"{name}{'-rehearsal' * args.rehearse}.json"
        path.write_text(json.dumps(result, indent=1) + "\n")
        summary.append(result)
    print(f"\n{machine['card']}, torch {machine['torch']}, Triton {machine['triton']}, commit {args.commit}")
    for result in summary:
        print(f"{result['part']:<14} {result['outcome']:<10} {result['seconds']:>4} s")
    sys.exit(any(result["outcome"] not in ("passed", "skipped") for result in summary))


if __name__ == "__main__":
    main()
