"""A checkpoint's chat templates: reading them, and choosing one for a request."""

from pathlib import Path

from farspan.checkpoint.files import is_present, read_checkpoint_text, read_json
from farspan.checkpoint.tokenizer_config import TOOL_TEMPLATE_FILE, TokenizerConfig
from farspan.common.errors import StartupError
from farspan.rpc.errors import invalid
from farspan.services.preprocessor.chat.detection import dialect_of_template
from farspan.services.preprocessor.chat.probe import Probe
from farspan.services.preprocessor.chat.template import ChatTemplate
from farspan.services.preprocessor.chat.template_traits import TemplateTraits, probe_template
from farspan.services.preprocessor.tokenizing.tokenizer import PromptTokenizer


class TemplateSet:
    """The "default" template, and "tool_use" where a checkpoint has a second one for tools."""

    def __init__(self, folder: Path, config: TokenizerConfig, tokenizer: PromptTokenizer, override: str | None) -> None:
        """`override` is a file that replaces them both."""
        self.sources = {"default": _read(Path(override).expanduser())} if override else _sources_in(folder, config)
        self._templates = {
            name: ChatTemplate(source, tokenizer, config.named_tokens) for name, source in self.sources.items()
        }
        probes = {
            (name, lists_tools): Probe(template, tokenizer, lists_tools)
            for name, template in self._templates.items()
            for lists_tools in (False, True)
        }
        self._traits = {key: probe_template(probe) for key, probe in probes.items()}
        found = (dialect_of_template(probes[name, True]) for name in ("tool_use", "default") if name in self.sources)
        self.dialect = next(filter(None, found), None)
        every = self._traits.values()
        self.shows_tools = any(traits.shows_tools for traits in every)
        self.end_tokens = {traits.end_of_turn for traits in every if traits.end_of_turn}
        if override and not any(traits.shows_user for traits in every):
            error = self._traits["default", False].error
            problem = f"fails on a plain user message: {error}" if error else "does not show a user's message"
            raise StartupError(f"--chat-template: the template in {override} {problem}")

    def choose(self, has_tools: bool, lists_tools: bool) -> tuple[ChatTemplate, TemplateTraits]:
        """`lists_tools` is false if the request's tools are all deferred."""
        names = ("tool_use", "default") if has_tools else ("default", "tool_use")
        found = [(self._templates[name], self._traits[name, lists_tools]) for name in names if name in self._templates]
        # One that failed on the samples may need this request's variables, and otherwise its error says what is wrong.
        usable = [each for each in found if each[1].shows_user] or [each for each in found if each[1].error]
        if not usable:
            problem = "the checkpoint has no chat template" + " that shows a user's message" * bool(found)
            raise invalid("messages", f"cannot be used: {problem} (see --chat-template)")
        return usable[0]


def _sources_in(folder: Path, config: TokenizerConfig) -> dict[str, str]:
    paths = {"default": folder / "chat_template.jinja", "tool_use": folder / TOOL_TEMPLATE_FILE}
    files = {name: _read(path) for name, path in paths.items() if is_present(path)}
    if "default" in files:
        return files
    found = config.chat_template or read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list):
        if not all(isinstance(entry, dict) and isinstance(entry.get("template"), str) for entry in found):
            raise StartupError(f"{folder}: each entry of chat_template must have a name and a template")
        return {entry["name"]: entry["template"] for entry in found if entry.get("name") in tuple(paths)} | files
    return {"default": found} | files if isinstance(found, str) else files


def _read(path: Path) -> str:
    if not (source := read_checkpoint_text(path)).strip():
        raise StartupError(f"the chat template {path} is empty")
    return source
