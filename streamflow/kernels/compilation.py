"""When this process last began to compile or capture.

That can take minutes, and must not be taken for a hang.
"""

import math
import time

last_began = -math.inf
"""By `time.monotonic`."""


def note_compilation() -> None:
    global last_began
    last_began = time.monotonic()
