"""The model's work on one reply, which may begin before anyone has asked for it."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from typing import Any

from ....errors import CONTEXT_FULL, RequestError, StreamflowError
from .context import prompt_budget, trim_threshold
from .conversation import as_messages, oldest_turns
from .items import Item
from .line import Line
from .settings import Settings

_NOTHING_SAID = "Greet the user."
# The protocol has no word for text to speech, so clients ask for it in their instructions.
_READ_THE_INPUT = re.compile(
    r"\b(?:read|say|speak|repeat)\b[^.]{0,120}\b(?:verbatim|word[ -]for[ -]word|exactly as|(?:out loud|aloud) exactly)",
    re.IGNORECASE,
)
_READ_THE_REST = re.compile(
    r"\s*(?:read|say|speak|repeat) (?:exactly|verbatim)[\w ]{0,40}:(.*)", re.IGNORECASE | re.S
)
_DELIVERY = re.compile(r"^Delivery instructions:(.*)", re.MULTILINE | re.S)

Output = tuple[str, Any]


class Generation:
    """Unread, it goes only a little way, since nothing is written without credit."""

    def __init__(
        self, line: Line, settings: Settings, items: Sequence[Item], own_input: bool = False
    ) -> None:
        """Unless the items are the response's `own_input`, the oldest are forgotten if they do not
        fit.
        """
        self._line = line
        self._settings = settings
        self._items = list(items)
        self._own_input = own_input
        self._outputs: asyncio.Queue[Output | Exception | None] = asyncio.Queue(1)
        self._task: asyncio.Task[None] | None = None
        self._rehearsing = False
        self.task = settings.task if settings.task in line.served.tasks else "speak"

    def start(self) -> None:
        self._task = self._task or self._line.spawn(self._run())

    def rehearse(self) -> None:
        """Only put the prompt in the prefix cache.

        If it is growing long, that is the prompt less its oldest turns.

        They are forgotten once the rest has been read. If a reply comes first, it has them and
        waits for nothing.
        """
        self._rehearsing = True
        self._items.append(Item("user", ["."]))
        if self.task != "speak":
            self.start()

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def outputs(self) -> AsyncIterator[Output]:
        self.start()
        while (output := await self._outputs.get()) is not None:
            if isinstance(output, Exception):
                raise output
            yield output

    async def _run(self) -> None:
        try:
            if (script := self._script()) is not None:
                await self._read_aloud(script)
            elif await self._has_a_question():
                while not await self._reply():
                    pass
        except Exception as error:
            await self._outputs.put(error)
        else:
            await self._outputs.put(None)

    def _script(self) -> str | None:
        """The text to read out, if this is text to speech."""
        settings = self._settings
        parts = [part for item in self._items[-1:] for part in item.parts]
        text = " ".join(part for part in parts if isinstance(part, str))
        if self.task == "speak" and not text:
            raise RequestError("This model only reads text aloud, and the last item has none.")
        if settings.aloud and self._own_input and "speak" in self._line.served.tasks:
            if not self._items and (rest := _READ_THE_REST.match(settings.instructions)):
                return rest[1].strip()
            if len(self._items) == 1 and text and _READ_THE_INPUT.search(settings.instructions):
                return text
        return text if self.task == "speak" else None

    async def _read_aloud(self, text: str) -> None:
        self.task, delivery = "speak", _DELIVERY.search(self._settings.instructions)
        params = self._settings.voice_params | {"instructions": delivery and delivery[1].strip()}
        if any(map(str.isalnum, text)):
            async with self._line.served.request(
                "speak", params, {"text": text}, self._line.on_step
            ) as session:
                await self._outputs.put(("text", text))
                async for output in session:
                    await self._outputs.put(output)

    async def _has_a_question(self) -> bool:
        """Audio with no speech gets no reply."""
        self._items = [item for item in self._items if self._own_input or not item.forgotten]
        for item in self._items if self._line.hears_text else ():
            for recording in item.recordings.values():
                if (
                    isinstance(result := await recording.transcript(), StreamflowError)
                    and item is self._items[-1]
                ):
                    raise result
        unanswered: list[Item] = []
        for item in self._items:
            unanswered = [*unanswered, item] if item.role == "user" else []
        return not any(item.recordings for item in unanswered) or bool(
            as_messages(unanswered, self._line.hears_text)
        )

    async def _reply(self) -> bool:
        """False if it did not fit, and is to be tried again with less."""
        line = self._line
        settings = self._settings
        forgets = not self._own_input and settings.truncation != "disabled"
        items = [item for item in self._items if self._own_input or not item.forgotten]
        leaving = [item for item in items if item.leaving] if forgets else []
        if self._rehearsing and leaving:
            items = [item for item in items if not item.leaving]
        messages = as_messages(items, line.hears_text)
        if settings.instructions.strip() or not messages:
            messages.insert(
                0, {"role": "system", "content": settings.instructions.strip() or _NOTHING_SAID}
            )
        params = settings.reply_params(line.served)
        if forgets and sum(item.role == "user" for item in items) > 1:
            limit = trim_threshold if self._rehearsing else prompt_budget
            params["max_prompt_tokens"] = limit(line.served, settings)
        began = False
        try:
            inputs = {"messages": messages}
            live = not self._rehearsing
            async with line.served.request(
                self.task, params, inputs, line.on_step, live
            ) as session:
                async for output in session:
                    if not self._rehearsing:
                        began = True
                        await self._outputs.put(output)
                    elif output[0] != "transcript":  # that comes before the prompt is read
                        break
        except RequestError as error:
            if (
                began
                or error.code != CONTEXT_FULL
                or not forgets
                or not self._make_room(items, leaving)
            ):
                raise
            return False
        if self._rehearsing:
            _forget(leaving)
        return True

    def _make_room(self, items: list[Item], leaving: list[Item]) -> bool:
        """False if nothing more can go."""
        kept_share = self._settings.retention.retention_ratio
        if self._rehearsing:
            # Its last turn is a blank, and the one before it may be the one that the caller takes
            # up.
            oldest = oldest_turns(items[:-1], kept_share, self._line.hears_text)
            for item in oldest:
                item.leaving = True
        else:
            # Some of the history without those that are leaving may have been read already.
            oldest = leaving or oldest_turns(items, kept_share, self._line.hears_text)
            _forget(oldest)
        return bool(oldest)


def _forget(items: list[Item]) -> None:
    for item in items:
        item.forgotten = True
