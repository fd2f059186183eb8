"""The examples in the docs run, and their links work."""

import itertools
import os
import re
import runpy
import subprocess
import sys
import threading

from streamflow import Audio, Client
from tests.helpers import ROOT, Server, example
from tests.serving.caller import pitch, sdk_for


def test_the_guides_model_installs_and_is_served(tmp_path):
    files = {"morse.py": "python", "pyproject.toml": "toml", "morse.yaml": "yaml"}
    texts = {name: example("docs/adding-a-model.md", language) for name, language in files.items()}
    assert "".join(texts.values()).count("\n") < 100
    (source := tmp_path / "source").mkdir()
    for name, text in texts.items():
        (source / name).write_text(text)
    install = [
        "install",
        "--quiet",
        "--no-index",
        "--no-build-isolation",
        "--target",
        tmp_path / "site",
        source,
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    with Server(
        source / "morse.yaml", env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    ) as server:
        with sdk_for(server) as sdk:
            heard = Audio.read(
                sdk.audio.speech.create(
                    model="any", voice="alloy", input="so", response_format="wav"
                ).read()
            )
        assert (
            "".join(str(int(beat.any())) for beat in heard.samples.reshape(-1, 1200))
            == "10101000" + "11101110111000"
        )
        assert pitch(heard) == 800
        with Client(server.url).stream(
            "speak", {"text": itertools.chain("e", iter(threading.Event().wait, 0))}
        ) as endless:
            assert next(endless).value.seconds == 0.2


def test_the_python_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(example("docs/api.md", "python"))
    assert runpy.run_path("example.py")["speech"].seconds > 1
    assert "transcript Why is the sky blue?" in capsys.readouterr().out


def test_every_link_leads_somewhere():
    links = [
        (page, *link)
        for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
        for link in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text())
    ]
    assert len(links) > 20
    for page, name, _ in links:
        assert (page.parent / name).exists(), page
    for page, name, anchor in (link for link in links if link[2]):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / (name or page.name)).read_text(), re.MULTILINE
        )
        assert anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ], page
