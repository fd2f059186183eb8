"""The model's work on one reply, which may begin before anyone has asked for it."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Sequence
from typing import Any

from ...errors import CONTEXT_FULL, RequestError, StreamflowError
from .conversation import as_messages, forget_oldest
from .items import Item
from .line import Line
from .settings import Retention, Settings

_REPLY_TOKENS = 1024
_HEADROOM = 0.85
_NOTHING_SAID = "Greet the user."
# The protocol has no word for text to speech, so clients ask for it in their instructions.
_READ_THE_INPUT = re.compile(
    r"\b(?:read|say|speak|repeat)\b[^.]{0,120}\b(?:verbatim|word[ -]for[ -]word|exactly as|(?:out loud|aloud) exactly)",
    re.IGNORECASE,
)
_READ_THE_REST = re.compile(r"\s*(?:read|say|speak|repeat) (?:exactly|verbatim)[\w ]{0,40}:(.*)", re.IGNORECASE | re.S)
_DELIVERY = re.compile(r"^Delivery instructions:(.*)", re.MULTILINE | re.S)

Output = tuple[str, Any]


class Generation:
    """Unread, it goes only a little way, since nothing is written without credit."""

    def __init__(self, line: Line, settings: Settings, items: Sequence[Item], own_input: bool = False) -> None:
        """Unless the items are the response's `own_input`, the oldest are forgotten if they do not fit."""
        self._line, self._settings, self._items, self._own_input = line, settings, list(items), own_input
        self._outputs: asyncio.Queue[Output | Exception | None] = asyncio.Queue(1)
        self._task: asyncio.Task[None] | None = None
        self._rehearsing = False
        self.task = settings.task if settings.task in line.served.tasks else "speak"

    def start(self) -> None:
        self._task = self._task or self._line.spawn(self._run())

    def rehearse(self) -> None:
        """Only put the prompt in the prefix cache, and make room now if the next turn would have to."""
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
        settings, parts = self._settings, [part for item in self._items[-1:] for part in item.parts]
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
            async with self._line.served.request("speak", params, {"text": text}, self._line.watcher) as session:
                await self._outputs.put(("text", text))
                async for output in session:
                    await self._outputs.put(output)

    async def _has_a_question(self) -> bool:
        """Audio with no speech gets no reply."""
        self._items = [item for item in self._items if self._own_input or not item.forgotten]
        for item in self._items if self._line.hears_text else ():
            for recording in item.recordings.values():
                if isinstance(result := await recording.transcript(), StreamflowError) and item is self._items[-1]:
                    raise result
        unanswered: list[Item] = []
        for item in self._items:
            unanswered = [*unanswered, item] if item.role == "user" else []
        return not any(item.recordings for item in unanswered) or bool(as_messages(unanswered, self._line.hears_text))

    async def _reply(self) -> bool:
        """False if it did not fit, and is to be tried again with less."""
        line, settings = self._line, self._settings
        items = [item for item in self._items if self._own_input or not item.forgotten]
        messages = as_messages(items, line.hears_text)
        if settings.instructions.strip() or not messages:
            messages.insert(0, {"role": "system", "content": settings.instructions.strip() or _NOTHING_SAID})
        params = settings.reply_params(line.served)
        forgets = not self._own_input and settings.truncation != "disabled"
        retention = settings.truncation if isinstance(settings.truncation, Retention) else Retention()
        if forgets and sum(item.role == "user" for item in items) > 1:
            params["max_prompt_tokens"] = self._budget(retention)
        began = False
        try:
            inputs, live = {"messages": messages}, not self._rehearsing
            async with line.served.request(self.task, params, inputs, line.watcher, live) as session:
                async for output in session:
                    if self._rehearsing:
                        break
                    began = True
                    await self._outputs.put(output)
        except RequestError as error:
            if began or error.code != CONTEXT_FULL or not forgets:
                raise
            # A rehearsal's last turn is a blank, and the one before it may be the one that the caller takes up.
            candidates = items[:-1] if self._rehearsing else items
            if not forget_oldest(candidates, retention.retention_ratio, line.hears_text):
                raise
            return False
        return True

    def _budget(self, retention: Retention) -> int | None:
        """The longest prompt that leaves room for a reply."""
        served, settings = self._line.served, self._settings
        if not served.takes(self.task, "max_prompt_tokens") or not (context := served.facts.get("context_size")):
            return None
        reply = settings.max_output_tokens if isinstance(settings.max_output_tokens, int) else _REPLY_TOKENS
        budget = context - min(reply, context // 4)
        if limit := retention.token_limits.post_instructions:
            preamble = Item("system", [settings.instructions, json.dumps(settings.tools)])
            budget = min(budget, limit + preamble.estimate_tokens(transcribed=True))
        return max(int(budget * (_HEADROOM if self._rehearsing else 1)), 1)
