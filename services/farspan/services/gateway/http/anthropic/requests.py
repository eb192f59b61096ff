"""Translates the body of a Messages request into the gRPC API's."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from farspan.common import limits
from farspan.protos.v1 import inference_pb2 as pb
from farspan.protos.v1.common_pb2 import Tool
from farspan.rpc.errors import check_limit, invalid
from farspan.services.api.json_fields import Fields, json_text
from farspan.services.api.openai_json import THINKING_MODES
from farspan.services.gateway.http.anthropic import schema
from farspan.services.gateway.http.anthropic.replies import MessageEncoder
from farspan.services.gateway.http.body import check_counts, check_inner_counts, parse_json
from farspan.services.gateway.http.protocol import Completion
from farspan.services.gateway.http.translation import ConversationBuilder, convert

# Claude Code's first system block. It differs between requests, so it would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_THINKING_MODES = THINKING_MODES | {"between_tools": pb.THINKING_MODE_ADAPTIVE}
_TOOL_MODES = {"auto": pb.TOOL_MODE_AUTO, "any": pb.TOOL_MODE_REQUIRED, "none": pb.TOOL_MODE_NONE}
_FIELD_NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "reasoning_effort": "output_config.effort",
    "thinking_mode": "thinking",
    "thinking_token_budget": "thinking.budget_tokens",
    "parallel_tool_calls": "tool_choice.disable_parallel_tool_use",
}

Placed = tuple[schema.Block, str]
"""A block, and its name in errors."""


def read_messages(data: bytes) -> Completion:
    """The model's name is not read: a client may name one of Anthropic's, and the reply says which model it was."""
    body = convert(_parse(data).values, schema.Request)
    output_format = (body.output_config and body.output_config.format) or body.output_format
    request = pb.ChatRequest(
        sampling=pb.SamplingParams(
            max_tokens=body.max_tokens,
            temperature=body.temperature,
            top_p=body.top_p,
            top_k=body.top_k,
            seed=body.seed,
            stop=body.stop_sequences,
        ),
        cache_salt=body.cache_salt or "",
        priority=body.priority or 0,
        parallel_tool_calls=not (body.tool_choice and body.tool_choice.disable_parallel_tool_use),
        thinking_token_budget=body.thinking.budget_tokens if body.thinking else None,
    )
    if output_format:
        request.response_format.json_schema = json_text(output_format.schema, "output_config.format")
    field_names = _Translator(body, request.conversation).run()
    encoder = MessageEncoder(expects_thinking=bool(body.thinking and body.thinking.type != "disabled"))
    return Completion(request, encoder, bool(body.stream), field_names)


def read_count_tokens(data: bytes) -> tuple[pb.TokenizeRequest, Mapping[str, str]]:
    request = pb.TokenizeRequest()
    return request, _Translator(convert(_parse(data).values, schema.Prompt), request.conversation).run()


def _parse(data: bytes) -> Fields:
    body = parse_json(data)
    check_counts(body, messages=limits.MESSAGES, tools=limits.TOOLS, system=limits.CONTENT_PARTS)
    check_counts(body, stop_sequences=limits.STOP_STRINGS)
    check_inner_counts(body, "messages", content=limits.CONTENT_PARTS)
    body.refuse("mcp_servers", [])
    body.refuse("container")
    return body


class _Translator:
    def __init__(self, body: schema.Prompt, conversation: pb.Conversation) -> None:
        self._body, self._conversation = body, conversation
        self._builder = ConversationBuilder(conversation, "messages")
        self._tools: dict[str, schema.Tool] = {}
        self._num_referenced_chars = 0

    def run(self) -> Mapping[str, str]:
        """Fills the conversation, and returns the body's names for its fields."""
        body, conversation = self._body, self._conversation
        if not body.messages:
            raise invalid("messages", "must have at least one message")
        self._add_tools()
        self._add_system(_placed(body.system, "system"), "system")
        for role, group in groupby(enumerate(body.messages), lambda it: it[1].role):  # neighbours are one turn
            turn = list(group)
            blocks = [it for index, message in turn for it in _placed(message.content, f"messages[{index}].content")]
            add = {"system": self._add_system, "user": self._add_user, "assistant": self._add_assistant}[role]
            add(blocks, f"messages[{turn[0][0]}]")
        if body.messages[-1].role == "assistant":
            last = conversation.messages[-1]
            conversation.continue_final_message = bool(last.content or last.reasoning or last.tool_calls)
            if not conversation.continue_final_message:
                del conversation.messages[-1]
        conversation.thinking_mode = (
            _THINKING_MODES[body.thinking.type] if body.thinking else pb.THINKING_MODE_UNSPECIFIED
        )
        conversation.reasoning_effort = (body.output_config and body.output_config.effort) or ""
        conversation.template_kwargs_json = json_text(body.chat_template_kwargs, "chat_template_kwargs")
        continued = {"continue_final_message": f"messages[{len(body.messages) - 1}]"}
        return self._builder.field_names | _FIELD_NAMES | continued

    def _add_tools(self) -> None:
        for index, given in enumerate(self._body.tools or ()):
            if given.get("type") not in (None, "custom"):  # Anthropic runs or defines these itself
                continue
            tool = convert(given, schema.Tool, param := f"tools[{index}]")
            self._tools[tool.name] = tool
            translated = Tool(
                name=tool.name,
                description=tool.description or "",
                parameters_json=json_text(tool.input_schema, f"{param}.input_schema"),
                strict=bool(tool.strict),
                shows_strict=tool.strict is not None,
                deferred=bool(tool.defer_loading),
            )
            self._builder.add_tool(translated, param, "input_schema")
        if (choice := self._body.tool_choice) is None:
            return
        if choice.type != "tool":
            self._conversation.tool_choice.mode = _TOOL_MODES[choice.type]
        elif choice.name is None:
            raise invalid("tool_choice.name", "is required")
        else:
            self._conversation.tool_choice.name = choice.name

    def _add_system(self, blocks: Sequence[Placed], param: str) -> None:
        kept: list[Placed] = []
        for block, name in blocks:
            if isinstance(block, schema.Text) and block.text.startswith(_BILLING_HEADER):
                block = schema.Text(block.text.partition("\n")[2].lstrip("\n"))
            kept += [] if block == schema.Text("") else [(block, name)]
        if kept:
            self._builder.begin("system", param)
            self._add_inputs(kept)

    def _add_user(self, blocks: Sequence[Placed], param: str) -> None:
        others: list[Placed] = []
        for block, name in blocks:
            if isinstance(block, schema.ToolResult):
                self._add_result(block, name)
            else:
                others.append((block, name))
        if others or not blocks:
            self._builder.begin("user", param)
            self._add_inputs(others)

    def _add_result(self, result: schema.ToolResult, param: str) -> None:
        self._builder.begin_result(result.tool_use_id, param, "tool_use_id")
        blocks = _placed(result.content, f"{param}.content")
        if result.is_error:  # no chat template has a flag for it
            first = blocks.pop(0)[0] if blocks and isinstance(blocks[0][0], schema.Text) else None
            self._builder.add_text(f"Error: {first.text}" if isinstance(first, schema.Text) else "Error")
        self._add_inputs(blocks)

    def _add_assistant(self, blocks: Sequence[Placed], param: str) -> None:
        texts = [block.text for block, _ in blocks if isinstance(block, schema.Text)]
        thoughts = [block.thinking for block, _ in blocks if isinstance(block, schema.Thinking)]
        self._builder.begin_assistant(texts, thoughts, param)
        for block, name in blocks:
            if isinstance(block, schema.ToolUse):
                self._builder.add_call(block.id, block.name, json_text(block.input, f"{name}.input"), name, "input")
            elif not isinstance(block, schema.Text | schema.Thinking | schema.RedactedThinking):
                raise invalid(f"{name}.type", "cannot be in an assistant's message")

    def _add_inputs(self, blocks: Iterable[Placed]) -> None:
        add_text = self._builder.add_text
        for block, name in blocks:
            match block:
                case schema.Text(text):
                    add_text(text)
                case schema.Image(schema.UrlSource(url)):
                    self._builder.add_image(pb.Image(url=url), name)
                case schema.Image(schema.Base64Source(data)):
                    self._builder.add_image(pb.Image(url=f"data:;base64,{data}"), name)
                case schema.Document(source, title, context):
                    if not isinstance(source, schema.TextSource | schema.ContentSource):
                        raise invalid(f"{name}.source", "must be of type text or content: PDF files are not read")
                    heading = "".join(f"{line}\n" for line in (title, context) if line)
                    if isinstance(source, schema.TextSource):
                        add_text(heading + source.data)
                    else:
                        self._add_inputs(
                            _placed(heading or None, name) + _placed(source.content, f"{name}.source.content")
                        )
                case schema.SearchResult(source, title, content):
                    add_text("\n".join([title, source, *(it.text for it in content)]))
                case schema.ToolReference(tool_name):
                    add_text(self._definition(tool_name, f"{name}.tool_name"))
                case _:
                    raise invalid(f"{name}.type", "cannot be in a message of this role")

    def _definition(self, name: str, param: str) -> str:
        """A deferred tool is described where it is found, since adding it to the list would change the whole prompt."""
        if (tool := self._tools.get(name)) is None:
            raise invalid(param, f"names {name[:200]!r}, which is not one of the tools")
        function = {"description": tool.description or "", "name": name, "parameters": tool.input_schema}
        text = f"<functions><function>{json_text(function, param)}</function></functions>"
        self._num_referenced_chars += len(text)
        check_limit(param, self._num_referenced_chars, limits.PROMPT_CHARS)
        return text


def _placed(content: str | Sequence[schema.Block] | None, param: str) -> list[Placed]:
    if isinstance(content, str):
        return [(schema.Text(content), param)]
    return [(block, f"{param}[{index}]") for index, block in enumerate(content or ())]
