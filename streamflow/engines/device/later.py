"""Values that the device is still computing."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch import Tensor

T = TypeVar("T")
U = TypeVar("U")
_UNREAD: Any = object()


class StreamEvent:
    """A point in a stream's work.

    `passed` changes only when the stream is polled, so all see it change at one moment.
    """

    __slots__ = ("event", "passed", "stream")

    def __init__(self, stream: Any = None, event: Any = None) -> None:
        self.stream = stream
        self.event = event
        self.passed = event is None

    def wait(self) -> None:
        self.event.synchronize()


PASSED = StreamEvent()


class Later(Generic[T]):
    """A value that will reach the host.

    An op may yield one to wait for it, which holds up no other request.
    """

    __slots__ = ("_event", "_offset", "_read", "_source", "_value")

    def __init__(
        self,
        read: Callable[[], T],
        mark: StreamEvent = PASSED,
        source: Tensor | None = None,
        offset: int = 0,
    ) -> None:
        self._read = read
        self._event = mark
        self._value = _UNREAD
        self._source = source
        self._offset = offset

    @property
    def ready(self) -> bool:
        return self._event.passed

    @property
    def on_device(self) -> bool:
        """Whether it waits for a device, and not for offloaded work."""
        return self._event.stream is not None

    @property
    def value(self) -> T:
        """Unless it is `ready`, this stops the whole worker until it is."""
        if self._value is _UNREAD:
            if not self._event.passed:
                self._event.wait()
            self._value = self._read()
            self._read = _UNREAD
            self._source = None
        return self._value

    def map(self, function: Callable[[T], U]) -> "Later[U]":
        """`function` must have no effects: it may be called late, or never."""
        return Later(lambda: function(self.value), self._event)

    def item(self: "Later[list[int]]", index: int = 0) -> "Later[int]":
        """One of a step's sampled ids.

        A later step can take it as an input without waiting for the host.
        """
        return Later(lambda: self.value[index], self._event, self._source, self._offset + index)

    def _place_on(self, stream: Any) -> tuple[Tensor, int] | None:
        """Where the stream's steps can find it, for as long as the host cannot."""
        usable = (
            self._source is not None and not self._event.passed and self._event.stream is stream
        )
        return (self._source, self._offset) if usable and self._source is not None else None


def value_of(item: Any) -> Any:
    return item.value if type(item) is Later else item


def is_pending(item: Any) -> bool:
    return type(item) is Later and not item._event.passed


def ends_loop(stop: Later[Any]) -> bool:
    """A stop signal that fails ends its loop too. The gate reports why."""
    try:
        return bool(stop.value)
    except Exception:
        return True
