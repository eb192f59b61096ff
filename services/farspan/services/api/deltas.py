"""Joins deltas: those that a slow reader has missed, or a whole reply's."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from farspan.protos.v1.inference_pb2 import ChoiceDelta, Reply
from farspan.protos.v1.parser_pb2 import ParseDelta


def join_output(deltas: Sequence[ChoiceDelta] | Sequence[ParseDelta], joined: ChoiceDelta) -> None:
    """Set the content, reasoning, tool calls and stop string of `joined`."""
    joined.content = "".join([delta.content for delta in deltas])
    joined.reasoning = "".join([delta.reasoning for delta in deltas])
    joined.matched_stop = deltas[-1].matched_stop
    for index, group in groupby((call for delta in deltas for call in delta.tool_calls), key=lambda call: call.index):
        pieces = list(group)
        joined.tool_calls.add(
            index=index,
            id=pieces[0].id,
            name=pieces[0].name,
            content_offset=pieces[0].content_offset,
            arguments_json="".join([piece.arguments_json for piece in pieces]),
            complete=pieces[-1].complete if pieces[-1].HasField("complete") else None,
        )


class ReplyJoiner:
    def __init__(self) -> None:
        self._rest = Reply()
        self._deltas: defaultdict[int, list[ChoiceDelta]] = defaultdict(list)

    def add(self, message: Reply) -> None:
        """Adds one message of the stream, and clears its `choices`."""
        for delta in message.choices:
            self._deltas[delta.index].append(delta)
        message.ClearField("choices")
        self._rest.MergeFrom(message)

    def whole(self) -> Reply:
        """The joined reply, with one entry for each choice, in order."""
        reply = Reply()
        reply.CopyFrom(self._rest)
        for index, deltas in sorted(self._deltas.items()):
            choice = reply.choices.add(index=index, finish_reason=deltas[-1].finish_reason)
            join_output(deltas, choice)
            for delta in deltas:
                choice.token_ids.extend(delta.token_ids)
                choice.logprobs.extend(delta.logprobs)
                choice.prompt_token_ids.extend(delta.prompt_token_ids)
                choice.prompt_logprobs.extend(delta.prompt_logprobs)
        return reply
