"""Values that the device is still computing."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor

T = TypeVar("T")
U = TypeVar("U")
_UNREAD: Any = object()


class PolledStream(Protocol):
    """What an event knows of the `DeviceStream` that recorded it."""

    def poll(self) -> None: ...


class StreamEvent:
    """A point in a stream's work, or with no stream, the end of offloaded work.

    `passed` changes only at a poll, so that every op sees it change at the same moment.
    """

    __slots__ = ("passed", "stream")

    def __init__(self, stream: PolledStream | None = None, *, passed: bool) -> None:
        self.stream = stream
        self.passed = passed

    def wait(self) -> None:
        """Blocks until the work before the event is done. It does not set `passed`."""
        raise NotImplementedError


PASSED = StreamEvent(passed=True)


class Later(Generic[T]):
    """A value that will reach the host.

    An op may yield one to wait for it, which holds up no other request.
    """

    __slots__ = ("_event", "_offset", "_read", "_source", "_value")

    def __init__(
        self,
        read: Callable[[], T],
        event: StreamEvent = PASSED,
        source: Tensor | None = None,
        offset: int = 0,
    ) -> None:
        self._read = read
        self._event = event
        self._value = _UNREAD
        # For sampled ids: the device tensor that holds them, and the index of the first.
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
        """Until the value is `ready`, reading it blocks the whole worker."""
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

    def _location_on(self, stream: PolledStream) -> tuple[Tensor, int] | None:
        """Where the stream's steps can read an id that the host cannot yet: a tensor and index."""
        if self._source is None or self._event.passed or self._event.stream is not stream:
            return None
        return self._source, self._offset


def value_of(item: Any) -> Any:
    return item.value if type(item) is Later else item


def is_pending(item: object) -> bool:
    return type(item) is Later and not item._event.passed


def ends_loop(stop: Later[Any]) -> bool:
    """A stop signal that fails ends its loop too. The gate reports why."""
    try:
        return bool(stop.value)
    except Exception:
        return True
