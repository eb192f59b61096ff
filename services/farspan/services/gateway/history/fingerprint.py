"""Digests of a prompt, which tell where two prompts differ without keeping either."""

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import islice

from xxhash import xxh3_64_intdigest as digest

from farspan.kv_store.index.memory import keys_of
from farspan.protos.v1.inference_pb2 import Conversation
from farspan.services.gateway.requests.job import Job

_MAX_MESSAGES = 1024  # a difference in a later one is not attributed
_ROLES = ("user", "assistant", "tool", "system", "developer", "root")
_INSTRUCTION_ROLES = _ROLES[3:]
_ROLE_NUMBERS = {role: number for number, role in enumerate(_ROLES)}


@dataclass(slots=True)
class Fingerprint:
    blocks: "array[int]"  # the start of each block's hash
    salt: int
    thread: int | None = None  # of the first message after the instructions, which a conversation's turns share
    preamble: int | None = None  # of all that comes before that message
    tools: int = 0
    settings: int = 0
    messages: "array[int]" = field(default_factory=lambda: array("Q"))
    roles: bytearray = field(default_factory=bytearray)

    @classmethod
    def of(cls, job: Job, conversation: Conversation | None) -> "Fingerprint":
        blocks = array("Q", keys_of(job.block_hashes) if job.block_hashes else b"")
        made = cls(blocks, hash(job.target.cache_salt))
        if conversation is None:
            return made
        made.tools = hash(tuple(digest(tool.SerializeToString()) for tool in conversation.tools))
        made.settings = hash(
            (conversation.template_kwargs_json, conversation.thinking_mode, conversation.reasoning_effort)
        )
        for message in islice(conversation.messages, _MAX_MESSAGES):
            made.messages.append(digest(message.SerializeToString()))
            made.roles.append(_ROLE_NUMBERS.get(message.role, 0))
            if made.thread is None and message.role not in _INSTRUCTION_ROLES:
                made.thread, made.preamble = made.messages[-1], hash((made.tools, made.settings, *made.messages[:-1]))
        return made

    @property
    def num_bytes(self) -> int:
        return 8 * len(self.blocks) + 9 * len(self.messages)

    def shares(self, other: "Fingerprint", num_blocks: int) -> bool:
        """Whether the first `num_blocks` are the same. Hashes are chained, so the last of them tells."""
        if num_blocks > min(len(self.blocks), len(other.blocks)):
            return False
        return not num_blocks or self.blocks[num_blocks - 1] == other.blocks[num_blocks - 1]

    def num_shared_blocks(self, other: "Fingerprint") -> int:
        return bisect_left(range(len(self.blocks)), True, key=lambda block: not self.shares(other, block + 1))

    def is_same_thread(self, other: "Fingerprint") -> bool:
        return self.thread is not None and (self.thread, self.salt) == (other.thread, other.salt)

    def changed_parts(self, earlier: "Fingerprint") -> list[str]:
        """The parts of the request that differ, in words, given that the tokens do. Empty if that is unknown."""
        if not (self.messages and earlier.messages):
            return []
        parts = ["the tools"] if self.tools != earlier.tools else []
        if self.settings != earlier.settings:
            parts.append("the thinking mode or the template's arguments")
        pairs = enumerate(zip(self.messages, earlier.messages, strict=False))
        if (index := next((index for index, (ours, theirs) in pairs if ours != theirs), None)) is not None:
            role = _ROLES[self.roles[index]]
            is_system_prompt = not index and role in _INSTRUCTION_ROLES
            parts.append("the system prompt" if is_system_prompt else f"message {index + 1} ({role})")
        elif len(self.messages) < len(earlier.messages):
            parts.append("the number of messages")
        elif not parts and len(earlier.messages) < _MAX_MESSAGES:
            parts.append("how the chat template renders the same messages")
        return parts
