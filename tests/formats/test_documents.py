"""The limits on the files that users give."""

from pathlib import Path

import pytest

from muonbench import MuonbenchError, Record
from muonbench.formats.documents import MAX_BYTES
from muonbench.formats.manifest import Manifest
from muonbench.study.spec import Study


@pytest.mark.parametrize("load", [Record.load, Manifest.load, Study.load])
def test_the_limits_on_size_and_nesting(load):
    with Path("big").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(MuonbenchError, match="larger than the limit"):
        load(Path("big"))
    for depth in (40, 100_000):
        lists = "[" * depth + "]" * depth
        Path("deep").write_text(f"recipe = {lists}" if load == Study.load else f'{{"training": {lists}}}')
        with pytest.raises(MuonbenchError, match="nested more than 32 deep"):
            load(Path("deep"))


def test_the_limit_on_a_grid():
    Path("s.toml").write_text("[grid]\n" + "".join(f"option{n} = {list(range(10))}\n" for n in range(30)))
    with pytest.raises(MuonbenchError, match="the limit is 10,000"):
        Study.load(Path("s.toml"))
