"""What the docs name exists, and what exists is in the docs."""

import re
from functools import cache

import pytest

from farspan.services.cli.commands import COMMANDS
from farspan.services.cli.flags import parse_command_line, switch
from farspan.services.cli.vllm_flags import VLLM_FLAGS
from tests.support.pages import PAGES, ROOT, Page, page_named

FOLDERS = ("kernels", "kv_store", "model_worker", "parser_service", "protos", "services", "tests", "benchmarks")
FLAGS = [flag for command in COMMANDS for flag in command.flags]
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def sources():
    return {path: path.read_text(encoding="utf-8") for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}


def script(module):
    path = ROOT / module.replace(".", "/")
    files = sorted(path.glob("__*__.py")) if path.is_dir() else [path.with_suffix(".py")]
    return sources()[files[-1]]  # a package's __main__, if it has one


@each_page
def test_links_lead_somewhere(page):
    for link in page.links:
        if not link.startswith("https://"):
            name, _, anchor = link.partition("#")
            target = (page.path.parent / name).resolve() if name else page.path
            assert target.exists(), link
            assert not anchor or anchor in Page(target).anchors, link


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert not {page.name for page in others} - set(readme.links)


@each_page
def test_the_files_that_are_named_exist(page):
    words = [word for words in (*page.commands(), *map(str.split, page.spans)) for word in words]
    for word in words:
        if word.startswith(tuple(f"{folder}/" for folder in (*FOLDERS, "deploy", "docs"))) and any(ROOT.glob(word)):
            continue
        if re.fullmatch(r"[a-z0-9_/]+\.py", word) and not word.startswith("convert_hf"):  # which is llama.cpp's
            assert any(path.match(word) for path in sources()), word
        else:
            assert not word.startswith(("tests/", "benchmarks/", "deploy/", "docs/")), word


@each_page
def test_commands_parse(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for words in (*page.commands(), *(span.split() for span in page.spans if span.startswith(("make ", "python -m")))):
        if words[0] == "make":
            assert words[1] in targets
        elif words[:2] == ["python", "-m"]:
            source = script(words[2])
            source += "".join(map(script, re.findall(r"^from (benchmarks\.\w+\.\w+)", source, re.MULTILINE)))
            assert not [word for word in words if FLAG.fullmatch(word) and f'"{word}"' not in source], words
        elif words[0] in ("farspan", "torchrun") or words[:2] == ["docker", "run"]:
            parse_command_line(COMMANDS, words[words.index("farspan") + 1 :], {})


@each_page
def test_the_flags_and_variables_in_the_text_exist(page):
    ours = {flag.name for flag in FLAGS} | {f"--no-{flag.name[2:]}" for flag in FLAGS if flag.convert is switch}
    scripts = "".join(text for path, text in sources().items() if path.is_relative_to(ROOT / "benchmarks"))
    foreign = {"--help", "--no-", "--node-rank", "--master-port"}  # argparse's and torchrun's
    ours |= {alias for flag in FLAGS for alias in flag.aliases}
    if page.path.name == "vllm.md":
        foreign |= {*VLLM_FLAGS, "--max_model_len"}
    for span in page.spans:
        if span.startswith(("--", "farspan ")):
            assert not [it for it in FLAG.findall(span) if it not in ours | foreign and f'"{it}"' not in scripts], span
    variables = {flag.variable for flag in FLAGS} | {f"{flag.variable}_FILE" for flag in FLAGS if flag.is_secret}
    for name in set(re.findall(r"\b(?:FARSPAN|FUZZ)_[A-Z_]+", page.text)) - variables:
        assert any(f'"{name}"' in text for text in sources().values()), name


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_every_flag_is_described_with_its_default(command):
    page = page_named({"plan": "parallelism.md", "train-draft": "speculation.md"}.get(command.name, "cli.md"))
    text = page.text + page_named("cli.md").text
    rows = [line.split("|")[1:3] for line in text.splitlines() if line.startswith("| `--")]
    for flag in command.flags:
        assert not flag.name.startswith("--") or flag.name in FLAG.findall(text)
        defaults = [default for names, default in rows if flag.name in FLAG.findall(names)]
        if defaults and flag.default not in (None, ()):
            shown = ("off", "on")[flag.default] if flag.convert is switch else str(flag.default).removesuffix(".0")
            assert any(shown in default.strip().split(", ") for default in defaults), flag.name
