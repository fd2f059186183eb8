"""Lets an op wait for CPU work or a network call, while its worker goes on stepping."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from .device.later import Later, StreamEvent

_THREADS = 4  # enough that one request's long call is not in the way of another's short one


class _Completion(StreamEvent):
    """An event that passes at the first `poll` after its future is done."""

    __slots__ = ("__weakref__", "future")

    def __init__(self, future: Future[Any]) -> None:
        super().__init__(passed=False)
        self.future = future

    def wait(self) -> None:
        concurrent.futures.wait([self.future])


# Not a WeakSet, which is slow to test for being empty. That is done around every step.
_unfinished: set[weakref.ref[_Completion]] = set()


def offload(function: Callable[..., Any], *arguments: Any) -> Later[Any]:
    """Starts `function(*arguments)` on a thread pool or, if it is `async`, on an event loop.

    Yield the result to wait.

    Dropping the result, as a cancelled request does, cancels a coroutine, or a call that has not
    begun. Python code in the function still competes with steps for the GIL. It must not use the
    device.
    """
    if inspect.iscoroutinefunction(function):
        future = asyncio.run_coroutine_threadsafe(function(*arguments), _event_loop())
    else:
        future = _thread_pool().submit(torch.inference_mode()(function), *arguments)
    completion = _Completion(future)
    _unfinished.add(weakref.ref(completion, _unfinished.discard))
    weakref.finalize(completion, future.cancel)
    _, write_end = _wakeup_pipe()
    future.add_done_callback(functools.partial(_wake_worker, write_end))
    return Later(future.result, completion)


def descriptor() -> int:
    """A file descriptor that is readable when `poll` may find finished work."""
    read_end, _ = _wakeup_pipe()
    return read_end


def poll() -> None:
    """Make the results of finished work ready. Only the thread that runs ops may call it."""
    if not _unfinished:
        return
    for reference in list(_unfinished):
        completion = reference()
        if completion and completion.future.done():
            completion.passed = True
            _unfinished.discard(reference)


def acknowledge() -> None:
    """Make `descriptor` unreadable again. Call `poll` afterwards."""
    with contextlib.suppress(BlockingIOError):
        os.read(descriptor(), 1 << 16)


def _wake_worker(write_end: int, future: Future[Any]) -> None:
    with contextlib.suppress(BlockingIOError):  # it is full, and so readable already
        os.write(write_end, b"\0")


@functools.cache
def _wakeup_pipe() -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        os.set_blocking(end, False)
    return ends


@functools.cache
def _thread_pool() -> ThreadPoolExecutor:
    """Starts a pool whose threads use one core each.

    Otherwise each would start an OpenMP pool of its own, to compete with the steps' pool.
    """
    pool = ThreadPoolExecutor(_THREADS, "streamflow-offload")
    all_started = threading.Barrier(_THREADS)

    def use_one_core(_: int) -> None:
        # torch sets a thread's count at its first use, which would undo the next line.
        torch.get_num_threads()
        torch.set_num_threads(1)
        all_started.wait()

    own_count = torch.get_num_threads()
    list(pool.map(use_one_core, range(_THREADS)))
    torch.set_num_threads(own_count)  # the last count to be set is also that of any new thread
    return pool


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="streamflow-offload-io", daemon=True).start()
    return loop
