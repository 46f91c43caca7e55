"""The common corruptions of Hendrycks and Dietterich (arXiv:1903.12261), and the 3D ones of Kar et al.
(arXiv:2203.01441)."""

from statistics import fmean

from muonbench.formats.outcomes import Average

ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}
"""On ImageNet-C, as a mean over the severities. Published by Hendrycks and Dietterich."""
COMMON = tuple(ALEXNET_ERRORS)
THREE_D = (
    *("near_focus", "far_focus", "bit_error", "color_quant", "flash", "fog_3d"),
    *("h265_abr", "h265_crf", "iso_noise", "low_light", "xy_motion_blur", "z_motion_blur"),
)
SEVERITIES = (1, 2, 3, 4, 5)
GENERATED = "generated"


def by_corruption(average: Average, samples: int) -> dict[str, dict[str, float]]:
    """The accuracy of each part, whose name is `CORRUPTION/SEVERITY`, by the two halves of that name."""
    table: dict[str, dict[str, float]] = {}
    for part, mask in average.parts.items():
        name, _, severity = part.partition("/")
        table.setdefault(name, {})[severity] = mask.bit_count() / samples
    return table


def mean_corruption_error(average: Average, samples: int) -> float | None:
    """ImageNet-C's mCE: the mean over the corruptions of the error divided by AlexNet's. None for any other images."""
    table = by_corruption(average, samples)
    if average.source != "ImageNet-C" or set(table) != set(COMMON):
        return None
    return fmean((1 - fmean(row.values())) / ALEXNET_ERRORS[name] for name, row in table.items())
