"""Joins the messages of a reply's stream into one."""

from collections import defaultdict

from farspan.protos.v1.inference_pb2 import ChoiceDelta, Reply


class ReplyJoiner:
    def __init__(self) -> None:
        self._rest = Reply()
        self._choices: defaultdict[int, ChoiceDelta] = defaultdict(ChoiceDelta)
        self._texts: defaultdict[int, list[str]] = defaultdict(list)

    def add(self, message: Reply) -> None:
        """Takes `message` apart."""
        for delta in message.choices:
            self._choices[delta.index].MergeFrom(delta)  # lists grow, but a string is replaced
            self._texts[delta.index].append(delta.content)
        message.ClearField("choices")
        self._rest.MergeFrom(message)

    def whole(self) -> Reply:
        """A reply with one entry for each choice, in order."""
        reply = Reply()
        reply.CopyFrom(self._rest)
        for index, choice in sorted(self._choices.items()):
            choice.content = "".join(self._texts[index])
            reply.choices.append(choice)
        return reply
