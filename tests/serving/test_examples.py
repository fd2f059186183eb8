"""The scripts in examples/ and the README's snippet run, against the shared toy server."""

import io
import runpy
import sys

import pytest

from streamflow import Audio
from tests.helpers import ROOT, example

from .clerk import ANSWER, SECONDS_PER_WORD

SPOKEN_ANSWER_SECONDS = len(ANSWER.split()) * SECONDS_PER_WORD


@pytest.fixture
def run(office, tmp_path, monkeypatch, capsys):
    """Runs a script in a temporary folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments, "--url", office.url])
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_script_has_a_test_and_is_listed():
    listing = (ROOT / "examples/README.md").read_text()
    for script in (ROOT / "examples").glob("*.py"):
        assert f"test_{script.stem}" in globals()
        assert f"examples/{script.name}" in listing


def test_chat(run):
    assert run("chat.py", "Hello") == f"{ANSWER}\n"


def test_speak(run, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello there.\nHow are you?\n"))
    assert "s of audio" in run("speak.py", "hello.wav")
    assert Audio.read(tmp_path / "hello.wav").seconds == 5 * SECONDS_PER_WORD


def test_converse(run, tmp_path):
    assert run("converse.py", "Hello", "answer.wav") == f"{ANSWER}\n"
    assert Audio.read(tmp_path / "answer.wav").seconds == SPOKEN_ANSWER_SECONDS


def test_the_snippet_in_the_readme(office, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(example("README.md", "python").replace("http://127.0.0.1:8000", office.url), {})
    assert capsys.readouterr().out == ANSWER
    assert Audio.read(tmp_path / "hello.wav").seconds == 2 * SECONDS_PER_WORD
