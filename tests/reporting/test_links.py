"""Links from a report to the files beside it."""

from pathlib import PurePosixPath, PureWindowsPath

import pytest

from muonbench.reporting.report import link_between


@pytest.mark.parametrize(
    ("kind", "folder", "file", "link"),
    [
        (PureWindowsPath, r"C:\work\pages", r"C:\work\results\a b.json", "../results/a%20b.json"),
        (PureWindowsPath, r"C:\work\pages", r"D:\work\a.json", ""),
        (PureWindowsPath, r"C:\pages", r"C:\Users\someone\a.json", ""),
        (PurePosixPath, "/work/pages", "/work/pages/javascript:a.json", "javascript%3Aa.json"),
        (PurePosixPath, "/pages", "/home/someone/a.json", ""),
    ],
)
def test_a_link_is_relative_and_never_spells_out_a_whole_path(kind, folder, file, link):
    assert link_between(kind(folder), kind(file)) == link
