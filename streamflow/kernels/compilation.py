"""Records when this process last began to compile a kernel or capture a graph.

That can take minutes, and must not be taken for a hang.
"""

import math
import time

last_began = -math.inf
"""On the clock of `time.monotonic`."""


def note_compilation() -> None:
    global last_began
    last_began = time.monotonic()
