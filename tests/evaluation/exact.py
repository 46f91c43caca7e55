"""The exact answers for a linear model under a mask and a list of errors, from SciPy's solvers and by enumeration."""

from itertools import product

import numpy as np
import torch
from scipy.optimize import linprog, minimize

from tests.toys import best_gain


def weights(model):
    return (parameter.detach().double().numpy() for parameter in model[1].parameters())


def gain_within(slope, image, mask, threat, size):
    """The largest slope·δ. `slope` and `image` are (channels, height, width), and `mask` is (height, width)."""
    if threat not in ("l0", "patch"):
        return best_gain(slope[:, mask].ravel(), image[:, mask].ravel(), threat, size)
    gains = np.maximum(slope * (1 - image), -slope * image).sum(0)
    if threat == "l0":
        return np.sort(gains[mask])[::-1][:size].sum()
    squares = (np.s_[top : top + size, left : left + size] for top, left in product(*map(range, mask.shape)))
    return max(gains[each].sum() for each in squares if mask[each].sum() == size**2)


def best_leads_within(model, x, y, masks, threat, size):
    """For each image, the most that a wrong class can lead the true one by."""
    weight, bias = weights(model)
    leads = []
    for image, label, mask in zip(x.double().numpy(), y.tolist(), masks.numpy(), strict=True):
        slopes = np.delete(weight - weight[label], label, 0)
        clean = slopes @ image.ravel() + np.delete(bias - bias[label], label)
        gains = [gain_within(slope.reshape(image.shape), image, mask, threat, size) for slope in slopes]
        leads.append((clean + gains).max())
    return torch.tensor(leads)


def best_lead_over(slopes, clean, point, free, norm, radius):
    """The largest value of the least of the functions `clean` + `slopes`·δ. Only the pixels in `free` move."""
    slopes = slopes[:, free]
    point = point[free]
    count = len(point)
    if norm == "l2":
        constraints = [
            {"type": "ineq", "fun": lambda v: clean + slopes @ v[:-1] - v[-1]},
            {"type": "ineq", "fun": lambda v: radius**2 - v[:-1] @ v[:-1]},
        ]
        bounds = [(-each, 1 - each) for each in point] + [(None, None)]
        start = np.r_[0 * point, clean.min()]
        return -minimize(lambda v: -v[-1], start, bounds=bounds, constraints=constraints, tol=1e-10).fun
    rows = np.c_[-slopes, slopes, np.ones(len(slopes))]
    limits = clean
    if norm == "l1":
        rows = np.r_[rows, [[1] * 2 * count + [0]]]
        limits = np.r_[limits, radius]
    bounds = [(0, min(room, radius)) for room in np.r_[1 - point, point]] + [(None, None)]
    return -linprog([0] * 2 * count + [-1], rows, limits, bounds=bounds).fun


def best_leads_towards(model, x, targets, norm, radius, mask=None):
    """For each image, the most that one of its `targets` can lead every class that is none of them by."""
    weight, bias = weights(model)
    free = np.ones(x[0].numel(), bool) if mask is None else mask.expand(x.shape[1:]).flatten().numpy()
    leads = []
    for point, classes in zip(x.flatten(1).double().numpy(), targets, strict=True):
        logits = weight @ point + bias
        harmless = [each for each in range(len(bias)) if each not in classes]
        problems = ((weight[target] - weight[harmless], logits[target] - logits[harmless]) for target in classes)
        leads.append(max(best_lead_over(*problem, point, free, norm, radius) for problem in problems))
    return torch.tensor(leads)
