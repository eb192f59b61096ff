"""Fetches the pixels that a worker asks for, from the preprocessor."""

import asyncio
from collections.abc import Sequence

from farspan.protos.v1.inference_pb2 import Conversation
from farspan.protos.v1.media_pb2 import MediaItem
from farspan.protos.v1.preprocessor_pb2 import PromptTarget, ReadPixelsRequest
from farspan.rpc.errors import RequestError
from farspan.services.gateway.clients.base import unavailable
from farspan.services.gateway.clients.preprocessor import PreprocessorLink


class PixelSource:
    """One request's files. They are sent again only if the preprocessor no longer has their pixels."""

    def __init__(
        self,
        preprocessor: PreprocessorLink,
        conversation: Conversation,
        target: PromptTarget,
        items: Sequence[MediaItem],
    ) -> None:
        self._preprocessor, self._conversation, self._target, self._items = preprocessor, conversation, target, items
        self._lock = asyncio.Lock()  # so that a file with many items is decoded once

    async def read(self, index: int) -> bytes:
        item = self._items[index]
        request = ReadPixelsRequest(digest=item.digest, target=self._target)
        name = f"messages[{item.message_index}].content[{item.part_index}]"
        async with self._lock:
            if pixels := await self._preprocessor.read_pixels(request):
                return pixels
            request.part.CopyFrom(self._conversation.messages[item.message_index].parts[item.part_index])
            try:
                pixels = await self._preprocessor.read_pixels(request)
            except RequestError as error:
                raise error.renamed({"messages[0].content[0]": name}) from None
        if not pixels:
            raise unavailable(f"{name} gave another picture when it was read again; send the request again")
        return pixels
