"""Runs a reply's sequences for as long as its client listens, and sends what they give."""

import asyncio
import json

from fastapi import Response
from starlette.types import Receive, Scope, Send

from torchchat.runner.server.errors import json_response
from torchchat.runner.server.reply import Reply
from torchchat.runner.server.worker import Mailbox, Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds chunks back
]
_CLIENT_LEFT = 499  # nginx's status for it, which only the metrics see


class Answer(Response):
    def __init__(self, worker: Worker, reply: Reply) -> None:
        super().__init__()
        self._worker, self._reply = worker, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = self._reply
        mailbox = self._worker.open(reply.requests, reply.streamed)
        left = asyncio.create_task(_until_disconnected(receive, mailbox))
        try:
            if reply.streamed:
                return await self._stream(mailbox, left, send)
            await mailbox.changed.wait()
        finally:
            left.cancel()
            self._worker.close(mailbox)
        if mailbox.error is not None:
            response = mailbox.error.response()
        elif mailbox.unfinished:
            response = Response(status_code=_CLIENT_LEFT)
        else:  # in a thread, as logprobs can run to megabytes
            response = await asyncio.to_thread(lambda: json_response(reply.whole(mailbox.events)))
        await response(scope, receive, send)

    async def _stream(self, mailbox: Mailbox, left: asyncio.Task[None], send: Send) -> None:
        """One write for each waking, however many events have gathered."""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        text, more = self._reply.opening(), True
        while not left.done():
            if text:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            if not more:
                return
            await mailbox.changed.wait()
            mailbox.changed.clear()
            error, events = mailbox.error, mailbox.events  # an error is read first, since it is set last
            text = "".join([self._reply.chunks(*events.popleft()) for _ in range(len(events))])
            if error is not None:
                text += f"data: {json.dumps(error.body())}\n\n"
            more = error is None and not self._reply.ended


async def _until_disconnected(receive: Receive, mailbox: Mailbox) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    mailbox.changed.set()
