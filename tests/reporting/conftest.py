"""Shared by the tests of reports."""

import json

import pytest


@pytest.fixture
def report(cli):
    return lambda *words: json.loads(cli("report", "--format", "json", *words).stdout)
