"""What the source imports is declared, and not there only because another package needs it."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
IMPORT = re.compile(r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?:  #.*)?$)", re.MULTILINE)


def test_every_imported_package_is_a_dependency_with_a_lower_bound():
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    declared = {canonicalize_name(it.name) for it in requirements if ">=" in str(it.specifier)}
    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("*/farspan/**/*.py")]
    imported = {"".join(names) for text in sources for names in IMPORT.findall(text)}
    providers = packages_distributions()
    undeclared = [
        name
        for name in imported - sys.stdlib_module_names - {"farspan"}
        if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))
    ]
    assert "torch" in imported and not undeclared
