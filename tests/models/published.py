"""The published configs and tensor lists, where they are beside the checkout."""

import json
import re

import pytest

from streamflow.checkpoints import Weights
from streamflow.topology import memory
from tests.helpers import ROOT

PUBLISHED = ROOT.parent / "shared/models"
needs_published = pytest.mark.skipif(
    not PUBLISHED.exists(), reason="the published configs are not beside the checkout"
)


def _expanded(pattern):
    if not (found := re.search(r"\{(\d+)\.\.(\d+)\}", pattern)):
        return [pattern]
    numbers = range(int(found[1]), int(found[2]) + 1)
    return [
        name for number in numbers for name in _expanded(pattern.replace(found[0], str(number), 1))
    ]


def published_tensors(family, file="tensors.txt", until="\0"):
    lines = (PUBLISHED / family / file).read_text().partition(until)[0].splitlines()
    entries = [line.split(" ", 1) for line in lines if line and line[0] != "#"]
    return {
        name: tuple(json.loads(shape)) for pattern, shape in entries for name in _expanded(pattern)
    }


def estimated(topology, monkeypatch):
    """The tensors that its nodes take on the meta device, and each node's memory."""
    taken = {}
    built = {}
    monkeypatch.setattr(Weights, "finish", lambda weights, ignore: taken.update(weights.taken))
    return taken, {node: memory.estimate(topology, node, built) for node in topology.placement}
