"""The examples in the docs run, and their links work."""

import re
import runpy

from streamflow import Pipeline
from tests.helpers import ROOT


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_the_small_model(tmp_path, monkeypatch):
    (tmp_path / "shout.py").write_text(example("docs/model-api.md", "python"))
    (tmp_path / "shout.yaml").write_text(example("docs/model-api.md", "yaml"))
    monkeypatch.syspath_prepend(tmp_path)
    with Pipeline(tmp_path / "shout.yaml") as pipeline:
        pieces = [value for _, value in pipeline.stream("shout", {"text": iter(["Hello the", "re. Bye"])})]
    assert pieces == ["HELLO THERE. ", "BYE"]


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
    for page, name, anchor in links:
        headings = re.findall(r"^#+ (.*)", (page.parent / (name or page.name)).read_text(), re.MULTILINE)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)], page
