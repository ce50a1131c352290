"""Cancels a request whose client has gone."""

from __future__ import annotations

import asyncio

from yatta.asgi._types import App, Message, Receive, Scope, Send

# An app that listens hears of it first. Django cancels its own view, but would leave it running
# if it were cancelled itself.
_HEAD_START_TURNS = 10  # of the loop, and not a time, which a busy host could sleep through


def cancelled_on_disconnect(app: App) -> App:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        # Bounded, so that an upload still feels backpressure.
        inbox: asyncio.Queue[Message] = asyncio.Queue(2)
        answered = False

        async def listen() -> None:
            while (message := await receive())["type"] != "http.disconnect":
                await inbox.put(message)
            if not answered:  # what follows a full answer is a background task, and goes on
                if not inbox.full():
                    inbox.put_nowait(message)
                for _ in range(_HEAD_START_TURNS):
                    await asyncio.sleep(0)
                cancellation.reschedule(0)
            while True:
                await inbox.put(message)

        async def relay(message: Message) -> None:
            nonlocal answered
            answered = message["type"] != "http.response.start" and not message.get("more_body")
            await send(message)

        try:
            async with asyncio.timeout(None) as cancellation:
                listener = asyncio.create_task(listen())
                try:
                    await app(scope, inbox.get, relay)
                finally:
                    listener.cancel()
        except TimeoutError:
            if not cancellation.expired():
                raise

    return guarded
