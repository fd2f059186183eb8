"""Streams a chat reply through OpenAI's SDK."""

import argparse

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question")
parser.add_argument("--url", default="http://127.0.0.1:8000")
arguments = parser.parse_args()

with OpenAI(base_url=f"{arguments.url}/v1", api_key="none") as client:
    chunks = client.chat.completions.create(
        model="any",  # the server has one model, and takes any name for it
        messages=[{"role": "user", "content": arguments.question}],
        stream=True,
    )
    for chunk in chunks:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
