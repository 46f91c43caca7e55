import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from muonbench.plugins import NORMS
from muonbench.threats.ball import into_ball
from muonbench.threats.norm import get_norm
from tests.toys import best_gain

pytestmark = pytest.mark.parametrize("name", NORMS.names())
ORDERS = {"linf": np.inf, "l2": 2, "l1": 1}
cases = given(st.integers(0, 10**6), st.sampled_from([1, 7, 300]), st.floats(1e-3, 20), st.floats(1e-3, 100))


@pytest.fixture(autouse=True, scope="module", params=["root finding", "sorting"])
def _solver(request):
    """A CPU takes the first way, and an accelerator the second."""
    with pytest.MonkeyPatch.context() as patch:
        for module in ("l1", "l2") if request.param == "sorting" else ():
            patch.setattr(f"muonbench.threats.{module}.may_stop_early", lambda _: False)
        yield


def draw(seed, pixels, scale, rows=4):
    """Pixels on the walls of the box, and steps with ties and zeros among them."""
    generator = torch.Generator().manual_seed(seed)
    x = (1.4 * torch.rand(rows, pixels, generator=generator) - 0.2).clamp(0, 1)
    step = torch.randn(rows, pixels, generator=generator)
    step[0], step[1] = step[0].sign(), step[1].round()
    return x, scale * step


def nearest_by_solver(name, x, step, radius):
    if name == "l1":  # δ = up − down makes the ball a linear constraint.
        split = np.c_[np.eye(len(x)), -np.eye(len(x))]
        box, ball = [(0, room) for room in np.r_[1 - x, x]], [{"type": "ineq", "fun": lambda v: radius - v.sum()}]
    else:
        split, cap = np.eye(len(x)), radius if name == "linf" else 1
        box = [(max(-p, -cap), min(1 - p, cap)) for p in x]
        ball = [{"type": "ineq", "fun": lambda v: radius**2 - v @ v}] * (name == "l2")
    found = minimize(
        lambda v: np.square(split @ v - step).sum(),
        np.zeros(split.shape[1]),
        jac=lambda v: 2 * split.T @ (split @ v - step),
        bounds=box,
        constraints=ball,
        method="SLSQP",
        options={"ftol": 1e-13, "maxiter": 500},
    )
    return x + split @ found.x


@pytest.mark.parametrize("radius", [0.05, 0.6, 3.0])
def test_projection_and_vertex_match_a_solver(name, radius):
    x, step = draw(0, 12, 0.7, rows=8)
    projected, vertex = get_norm(name).project(x, x + step, radius), get_norm(name).vertex(x, step, radius)
    for row, (p, s) in enumerate(zip(x.double().numpy(), step.double().numpy(), strict=True)):
        np.testing.assert_allclose(projected[row], nearest_by_solver(name, p, s, radius), atol=2e-5)
        assert (vertex[row].numpy() - p) @ s == pytest.approx(best_gain(s, p, name, radius), abs=2e-5)


@cases
def test_every_point_lies_in_ball_and_box(name, seed, pixels, radius, scale):
    norm, (x, step) = get_norm(name), draw(seed, pixels, scale)
    uniform = torch.rand(x.shape, generator=torch.Generator().manual_seed(seed))
    for point in (
        norm.project(x, x + step, radius),
        norm.vertex(x, step, radius),
        norm.random_start(x, radius, uniform),
    ):
        assert point.min() >= 0 and point.max() <= 1
        assert np.linalg.norm((point - x).double(), ORDERS[name], axis=1).max() <= radius * (1 + 1e-5) + 1e-5


@cases
def test_projection_is_idempotent_and_no_feasible_point_is_nearer(name, seed, pixels, radius, scale):
    norm, (x, step) = get_norm(name), draw(seed, pixels, scale)
    point = norm.project(x, x + step, radius)
    torch.testing.assert_close(norm.project(x, point, radius), point, atol=1e-5, rtol=0)
    away = (x + step - point).double()
    rival = norm.vertex(x.double(), away, radius)
    assert ((rival - point) * away).sum(1).max() <= 2e-3 * (1 + radius) * (1 + away.abs().max())


@cases
def test_the_verifier_leaves_no_rounding_outside_the_ball(name, seed, pixels, radius, scale):
    x, step = draw(seed, pixels, scale)
    point = into_ball(get_norm(name), x, x + step, radius)
    assert np.linalg.norm(point.double() - x.double(), ORDERS[name], axis=1).max() <= radius + 1e-7
    assert point.min() >= 0 and point.max() <= 1


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_an_ascent_step_has_unit_size_at_any_gradient_scale(name, scale):
    norm, (_, gradient) = get_norm(name), draw(0, 50, 1)
    step = norm.ascent(scale * gradient, torch.full((4, 1), 5.0))
    torch.testing.assert_close(norm.size(step), torch.ones(4))
    assert ((step * gradient).sum(1) > 0).all()
    assert not norm.ascent(0 * gradient, torch.full((4, 1), 5.0)).any()


@cases
def test_the_solvers_agree(name, seed, pixels, radius, scale):
    norm, (x, step) = get_norm(name), draw(seed, pixels, scale)
    radii, support = radius * torch.tensor([[0.0], [0.3], [1], [2]]), torch.tensor([[0.5], [2], [3.3], [400]])
    found = []
    for early in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            for module in ("l1", "l2"):
                patch.setattr(f"muonbench.threats.{module}.may_stop_early", lambda _, early=early: early)
            gain = ((norm.vertex(x, step, radii) - x) * step).sum(1) / scale
            found.append((norm.project(x, x + step, radii), gain, norm.ascent(step, support)))
    torch.testing.assert_close(*found, atol=2e-4, rtol=1e-4)
