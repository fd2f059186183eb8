"""The entry point of a worker process."""

import contextlib
import logging
import os
import select
import shutil
import sys
import threading
from pathlib import Path

import msgspec
import torch

from ..protocol import WorkerConfig
from .worker import Worker


def main() -> None:
    socket_folder = Path(sys.argv[1])
    name = sys.argv[2]
    config = sys.stdin.buffer.readline()
    watcher = threading.Thread(target=_exit_with_parent, args=(socket_folder,), daemon=True)
    watcher.start()
    logging.basicConfig(format=f"%(asctime)s worker {name.replace('%', '%%')}: %(message)s")
    # Each request's text is already encoded on a thread. A pool of the tokenizer's own would spin
    # beside the steps.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        with torch.inference_mode():
            Worker(name, socket_folder, msgspec.json.decode(config, type=WorkerConfig)).run()
    except Exception:
        parent_is_gone = select.select([0], [], [], 0)[0]
        if parent_is_gone:  # the error follows from that, and is no news
            watcher.join()
        logging.exception("crashed")
        # A device or a peer that has failed could hold up an orderly exit.
        os._exit(1)


def _exit_with_parent(socket_folder: Path) -> None:
    """Standard input ends when the process that started this one is gone, however it went."""
    with contextlib.suppress(OSError):
        os.read(0, 1)
    shutil.rmtree(socket_folder, ignore_errors=True)  # a killed parent cannot do it
    os._exit(0)
