"""Hiding the user's folders in messages and documents."""

import pytest

from muonbench.privacy import without_folders, without_real_folders


@pytest.mark.parametrize("hide", [without_folders, without_real_folders])
@pytest.mark.parametrize("name", ["plain", "Secret Project", "two  spaces (old)", "größe 1"])
def test_no_part_of_a_folders_name_is_left(hide, name, tmp_path):
    folder = tmp_path / name / "more of it"
    folder.mkdir(parents=True)
    assert hide(f"failed in {folder / 'model.py'} at line 3") == "failed in model.py at line 3"


@pytest.mark.parametrize("text", ["L∞ 8/255 and 1/2", "<td>a</td><br/>", "https://example.org/tmp/a"])
def test_text_with_slashes_that_is_no_path_stays(text):
    assert without_real_folders(text) == text
