import pytest

from muonbench.findings import Findings


@pytest.mark.parametrize(
    ("images", "right", "flagged"),
    [
        ([20, 20], [12, 12], True),
        ([20, 20], [15, 15], False),
        ([100, 20, 10], [100, 1, 0], True),
        ([100, 20, 10], [95, 8, 3], False),
        ([30, 2], [30, 0], False),
        ([1] * 8, [1, *[0] * 7], False),
    ],
)
def test_chance_and_one_answer_are_flagged_on_any_class_shares(images, right, flagged):
    labels = [label for label, count in enumerate(images) for _ in range(count)]
    correct = [place < hits for count, hits in zip(images, right, strict=True) for place in range(count)]
    (findings := Findings()).check_clean_accuracy(correct, labels, len(images), None)
    assert findings.flags == (["clean"] if flagged else [])
