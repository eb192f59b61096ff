"""Imports every module of Farspan, and exits with status 1 if any cannot be imported."""

import importlib
import sys
import traceback
from pathlib import Path

root, failures = Path(__file__).parents[1], {}
for path in sorted(root.glob("*/farspan/**/*.py")):
    if path.name != "__main__.py":
        name = ".".join(path.relative_to(root).with_suffix("").parts[1:]).removesuffix(".__init__")
        try:
            importlib.import_module(name)
        except Exception as error:
            failures.setdefault(repr(error), f"{name}:\n{''.join(traceback.format_exception(error, limit=-2))}")
sys.exit("\n".join(failures.values()) or 0)
