"""Asks a question, prints the reply as it is written, and saves the same reply as speech."""

import argparse

from streamflow import Audio, Client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question")
parser.add_argument("out", help="the WAV file to write")
parser.add_argument("--url", default="http://127.0.0.1:8000")
arguments = parser.parse_args()

messages = [{"role": "user", "content": arguments.question}]
pieces = []
with Client(arguments.url).stream("converse", {"messages": messages}, max_tokens=64) as response:
    # The outputs are interleaved, because speech starts before the text is finished.
    for name, value in response:
        if name == "text":
            print(value, end="", flush=True)
        elif name == "audio":
            pieces.append(value)
print()

Audio.join(pieces).save(arguments.out)
