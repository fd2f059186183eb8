"""Speaks standard input into a WAV file. Speech is made while the text is still arriving."""

import argparse
import sys

from streamflow import Audio, Client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", help="the WAV file to write")
parser.add_argument("--url", default="http://127.0.0.1:8000")
arguments = parser.parse_args()

# An input that is an iterator is sent piece by piece: here, one line at a time.
lines = iter(sys.stdin)
pieces = []
with Client(arguments.url).stream("speak", {"text": lines}) as response:
    for name, value in response:
        if name == "audio":
            print(f"received {value.seconds:.2f} s of audio")
            pieces.append(value)

Audio.join(pieces).save(arguments.out)
