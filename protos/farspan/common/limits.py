"""How large a request may be. docs/limits.md states each of these; media files have limits of their own."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limit:
    maximum: int
    unit: str

    def __str__(self) -> str:
        return f"{self.maximum:,} {self.unit}"


HTTP_BODY = Limit(64 << 20, "bytes in an HTTP body")
# A million tokens are 4 MB as ids and about as much as text; the rest is room for their logprobs and for media.
GRPC_MESSAGE = Limit(256 << 20, "bytes in a gRPC message")
# A byte or two can stand for an object of a hundred, so bytes alone do not bound what decoding costs.
VALUES = Limit(1 << 21, "JSON or protobuf values")
JSON_DEPTH = Limit(128, "levels of JSON")

MESSAGES = Limit(65_536, "messages")
CONTENT_PARTS = Limit(131_072, "content parts")
TOOL_CALLS = Limit(65_536, "tool calls")
TOOLS = Limit(4096, "tools")
PROMPT_CHARS = Limit(64 << 20, "characters in the rendered prompt")
TEXT_BYTES = Limit(64 << 20, "bytes in one text")
TOKENIZED = Limit(1 << 21, "tokens")

PROMPTS = Limit(1024, "prompts")
PROMPT_LOGPROBS = Limit(1 << 22, "prompt logprobs, counting alternatives and each choice")
CHOICES = Limit(128, "choices")
STOP_STRINGS = Limit(64, "strings")
STOP_CHARS = Limit(1024, "characters in a string")
STOP_TOKEN_IDS = Limit(1024, "token ids")
LOGIT_BIASES = Limit(16_384, "entries")
CACHE_SALT = Limit(1024, "characters")

# Of any schema.
SCHEMA_BRANCHES = Limit(10_000, "$refs and anyOf, oneOf or allOf branches for one value")
SCHEMA_CHAIN = Limit(64, "nested $refs and anyOf, oneOf or allOf branches")
# Of what is enforced.
SCHEMA_NODES = Limit(1 << 19, "subschemas in an enforced schema")
PATTERN_LENGTH = Limit(16_384, "characters in a pattern")
PATTERN_DEPTH = Limit(32, "nested groups in a pattern")
USER_GRAMMAR = Limit(128 << 10, "characters in a Lark or GBNF grammar")
GRAMMAR = Limit(4 << 20, "bytes of grammar")
CHECK_TIME = Limit(2, "seconds to check a finished value")

# Of all the requests in a gateway. A choice is open from its arrival until the client has read it.
DEFAULT_QUEUE_LENGTH = 4096
QUEUED_BYTES = Limit(2 << 30, "bytes of open requests and unread replies")
GRPC_UPLOADS = Limit(1 << 30, "bytes of gRPC requests that are still arriving")
QUEUED_TOKENS = Limit(1 << 27, "prompt tokens in open requests")
QUEUED_PIXELS = Limit(4 << 30, "bytes of pixels in open requests")

PARSER_STREAMS = Limit(65_536, "streams in a call")


class OverLimit(ValueError):
    """The error for an exceeded limit. With no `opening`, the message is worded to follow a field's name."""

    def __init__(self, limit: Limit, place: str = "", opening: str = "") -> None:
        super().__init__(f"{opening}is over the limit of {limit}" + (f", at {place}" if place else ""))
        self.limit, self.place = limit, place
