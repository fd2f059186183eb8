"""A connection's responses: which run, which wait, and the work that is done ahead of them."""

import secrets
from collections.abc import Sequence
from typing import Any

from ....errors import RequestError
from .context import trim_threshold
from .generation import Generation
from .items import Item
from .line import Line
from .response import Response
from .settings import Settings

_OUT_OF_BAND_AT_ONCE = 4
_MAX_RESPONSES = 256
_LAST_WORDS_SECONDS = 1.0


class Replies:
    def __init__(self, line: Line) -> None:
        self._line = line
        self._active: list[Response] = []
        self.latest: Response | None = None
        """Of those in the conversation."""
        self._ahead: Generation | None = None
        self._draft: tuple[Item, Settings] | None = None
        self._ahead_of: tuple[int, Settings] | None = None
        self._answer_owed = False

    @property
    def writing(self) -> bool:
        return bool(self.latest and self.latest.active)

    @property
    def holding_the_floor(self) -> bool:
        """What is said over an answer's last words is the next turn, and no interruption."""
        return self.writing or bool(
            self.latest and self.latest.seconds_unplayed > _LAST_WORDS_SECONDS
        )

    def create(
        self,
        settings: Settings,
        own_input: Sequence[Item] | None = None,
        in_conversation: bool = True,
        metadata: dict[str, Any] | None = None,
        generation: Generation | None = None,
    ) -> None:
        if in_conversation and self.writing:
            message = "The conversation has a response in progress. Wait for it, or cancel it."
            raise RequestError(message, code="conversation_already_has_active_response")
        if len(self._active) >= _MAX_RESPONSES:
            raise RequestError(
                f"A connection may have only {_MAX_RESPONSES} responses in progress."
            )
        if generation is None:
            settings = _seeded(settings)
            items = self._line.conversation.items if own_input is None else own_input
            generation = Generation(self._line, settings, items, own_input is not None)
        response = Response(
            self._line, settings, generation, in_conversation, metadata, self._ended
        )
        self._active.append(response)
        if in_conversation:
            self.drop_work_ahead()
            self.latest = response
            self._answer_owed = False
        self._start_those_due()

    def in_progress(self, response_id: object) -> Response | None:
        """With no id, that of the conversation."""
        found = (
            each
            for each in self._active
            if (each.id == response_id if response_id else each.in_conversation)
        )
        return next(found, None)

    def cancel(self, response_id: str | None) -> None:
        if not (response := self.in_progress(response_id)):
            raise RequestError(
                "There is no such response in progress.", code="response_cancel_not_active"
            )
        response.cancel("client_cancelled")

    def truncated(self, item: Item) -> None:
        """The client has stopped playing it, so more of it would not be heard either."""
        if self.latest and item in self.latest.output:
            self.latest.cancel("client_cancelled")

    def interrupt(self) -> Response | None:
        """Returns the response that the caller has talked over, if any."""
        interrupted = self.latest if self.holding_the_floor else None
        self._answer_owed = False
        if self.latest:
            self.latest.cancel("turn_detected")
        return interrupted

    def answer_again(self, interrupted: Response) -> None:
        """What cut it off was a murmur. With the same seed, it is the same answer."""
        conversation = self._line.conversation
        # A call is not made twice.
        if not self.writing and not any(item.fields for item in interrupted.output):
            for item in set(interrupted.output) & set(conversation.items):
                conversation.delete(item)
            self.create(interrupted.settings)

    def rehearse(self) -> None:
        """Have the model read the conversation so far, while the caller is listening or talking."""
        line = self._line
        if (
            line.settings.type == "realtime"
            and not self.writing
            and self._ahead_of != self._state()
        ):
            self.drop_work_ahead()
            self._ahead, self._ahead_of = (
                Generation(line, line.settings, line.conversation.items),
                self._state(),
            )
            self._ahead.rehearse()

    def resume_trimming(self) -> None:
        """A draft has stopped the reading of a shorter history, and the caller has gone on
        talking.
        """
        if any(item.leaving and not item.forgotten for item in self._line.conversation.items):
            self.rehearse()

    def draft(self, turn: Item) -> None:
        """Begin the answer to a turn that may not be over."""
        line = self._line
        if not self.writing:
            self.drop_work_ahead()
            self._draft, self._ahead_of = (turn, _seeded(line.settings)), self._state()
            self._ahead = Generation(line, self._draft[1], [*line.conversation.items, turn])
            self._ahead.start()

    def take_draft(self, turn: Item) -> tuple[Settings, Generation] | None:
        """It holds only if nothing has changed since it was begun."""
        if not (
            self._ahead
            and self._draft
            and self._draft[0] is turn
            and self._ahead_of == self._state()
        ):
            return None
        taken = (self._draft[1], self._ahead)
        self._ahead = None
        return taken

    def answer(self, draft: tuple[Settings, Generation] | None) -> None:
        if self.writing:
            self._answer_owed = True
        elif draft:
            self.create(draft[0], generation=draft[1])
        else:
            self.create(self._line.settings)

    def drop_draft(self) -> None:
        if self._draft:
            self.drop_work_ahead()

    def drop_work_ahead(self) -> None:
        if self._ahead:
            self._ahead.cancel()
        self._ahead = None
        self._draft = None
        self._ahead_of = None

    def _state(self) -> tuple[int, Settings]:
        return self._line.conversation.revision, self._line.settings

    def _ended(self, response: Response) -> None:
        self._active.remove(response)
        self._start_those_due()
        if response.in_conversation and self._answer_owed:
            self.create(self._line.settings)
        elif response.in_conversation:
            is_being_heard = (
                response.status in ("completed", "incomplete") and response.speech.seconds > 0
            )
            if is_being_heard or self._may_need_trimming(response):
                self.rehearse()

    def _may_need_trimming(self, response: Response) -> bool:
        """A rough guess, which errs towards yes. The rehearsal finds out."""
        line = self._line
        threshold = trim_threshold(line.served, line.settings)
        if threshold is None or line.settings.truncation == "disabled":
            return False
        estimate = sum(
            item.estimate_tokens(line.hears_text)
            for item in line.conversation.items
            if not item.forgotten
        )
        return max(estimate, response.total_tokens) > threshold / 2

    def _start_those_due(self) -> None:
        """A client may send a whole page at once, sentence by sentence, and it is waiting for the
        first.
        """
        others = [each for each in self._active if not each.in_conversation][:_OUT_OF_BAND_AT_ONCE]
        for response in self._active:
            if (response.in_conversation or response in others) and not response.started:
                response.start()


def _seeded(settings: Settings) -> Settings:
    return (
        settings
        if settings.seed is not None
        else settings.model_copy(update={"seed": secrets.randbits(63)})
    )
