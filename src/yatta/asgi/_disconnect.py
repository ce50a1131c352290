"""Cancels a request whose client has gone."""

from __future__ import annotations

import asyncio

from yatta.asgi._types import App, Message, Receive, Scope, Send

# The app gets this many turns of the event loop to handle a disconnect before it is cancelled.
# Django cancels its own view on a disconnect, but would leave the view running if it were cancelled
# first. This counts turns and not time, because a busy host could let a short time pass without
# running the app.
_HEAD_START_TURNS = 10
# The messages that can end a response. Others, such as early hints, say nothing about its progress.
_BODY_MESSAGES = {"http.response.body", "http.response.pathsend", "http.response.zerocopysend"}


def cancelled_on_disconnect(app: App) -> App:
    """Wrap `app`, so that a request is cancelled if its client leaves before the response ends."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        # `listen` reads messages ahead of the app, to see a disconnect. The queue is bounded, so
        # that backpressure still slows an upload.
        inbox: asyncio.Queue[Message] = asyncio.Queue(2)
        answered = False

        async def listen() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                await inbox.put(message)
            # After a complete response, the app is running background tasks, which are not
            # cancelled.
            if not answered:
                if not inbox.full():
                    inbox.put_nowait(message)
                for _ in range(_HEAD_START_TURNS):
                    await asyncio.sleep(0)
                cancellation.reschedule(0)
            while True:
                await inbox.put(message)

        async def send_and_track(message: Message) -> None:
            nonlocal answered
            if message["type"] in _BODY_MESSAGES:
                answered = not message.get("more_body")
            await send(message)

        try:
            async with asyncio.timeout(None) as cancellation:
                listener = asyncio.create_task(listen())
                try:
                    await app(scope, inbox.get, send_and_track)
                finally:
                    listener.cancel()
        except TimeoutError:
            if not cancellation.expired():
                raise

    return guarded
