"""The code blocks and topologies that the first release documented, which must keep working.

They are stored verbatim in `data/released`. Never edit them: users have programs like them.
"""

import ast
from pathlib import Path

import pytest

from tests.helpers import example

RELEASED = Path(__file__).parent / "data/released"


def released(page, language, index=0):
    """Like `example`, but the block is as it was released."""
    return (RELEASED / "docs" / f"{Path(page).stem}.{language}.{index}.txt").read_text()


def each_version(page, index=0):
    """Runs a test with `code` as the released Python block, and as today's if that differs."""
    versions = {"released": released(page, "python", index)}
    current = example(page, "python", index)
    if ast.dump(ast.parse(current)) != ast.dump(ast.parse(versions["released"])):
        versions["current"] = current
    return pytest.mark.parametrize("code", versions.values(), ids=versions)
