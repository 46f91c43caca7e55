"""What follows a failed capture. This file runs last, so that on a real GPU a failure here hides no other result."""

import pytest
import torch

from muonbench.runtime.captured import Captured

pytestmark = pytest.mark.gpu


def reads_a_value(x):
    return (x * float(x.sum()),)


def fails_only_in_a_capture(x):
    if torch.cuda.is_current_stream_capturing():
        float(x.sum())
    return (x * x.sum(),)


@pytest.mark.parametrize("function", [reads_a_value, fails_only_in_a_capture])
def test_after_a_failed_capture_the_work_random_draws_and_other_graphs_go_on(function, cuda_only, caplog):
    x = torch.arange(3.0, device="cuda")
    failing = Captured(function)
    assert [failing(each)[0].tolist() for each in (x, 2 * x)] == [[0, 3, 6], [0, 12, 24]]
    assert caplog.text.count("cannot be recorded") == 1
    assert torch.rand(4, device="cuda").isfinite().all()
    doubling = Captured(lambda x: (2 * x,))
    assert doubling(x)[0].tolist() == [0, 2, 4] and doubling.graph is not None
