"""Norms and radii as people type them."""

from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muonbench import MuonbenchError
from muonbench.formats.threat import format_radius, parse_norms, parse_radius, parse_threats


@pytest.mark.parametrize("text", ["linf+l1", "L1, Linf", "inf,1", "L_inf l1", "L∞+L1", ["l1", "LINF"]])
def test_norms_in_any_spelling(text):
    assert parse_norms(text) == ["linf", "l1"]


@pytest.mark.parametrize("radius", ["8/255", " 8 / 255 ", 8 / 255, Fraction(8, 255), "8.0/255.", "16/510"])
def test_a_radius_is_exact(radius):
    assert parse_threats({"Linf": radius}) == parse_threats("linf=8/255") != parse_threats("linf=0.031")


@given(st.fractions(0, 1000, max_denominator=10**6))
def test_a_radius_survives_being_written(radius):
    assert parse_radius(format_radius(radius)) == radius


@pytest.mark.parametrize("radius", ["", "nan", "inf", "1/0", "8/255/2", "1e999999999", "-1", None, True])
def test_a_bad_radius_is_refused(radius):
    with pytest.raises(MuonbenchError, match="radius"):
        parse_radius(radius)
