"""How many images go through a model at once."""

import torch

_DIVISORS = (1, 2, 4, 16, 64)

_LARGEST_USUAL = 3 * 300 * 300


def default_batch_size(shape: tuple[int, int, int], device: torch.device) -> int:
    """256 CIFAR images or 16 ImageNet ones on a CPU, fewer of larger ones, and four times that on an accelerator."""
    values = shape[0] * shape[1] * shape[2]
    fewest = max(4, min(16, 16 * _LARGEST_USUAL // values))
    return max(fewest, min(256, 256 * 3072 // values)) * (1 if device.type == "cpu" else 4)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in ("out of memory", "can't allocate memory")
    )


def padded_size(count: int, batch_size: int) -> int:
    """The least of a few fixed sizes that holds `count` images, as cuDNN and Metal plan anew for each shape.

    Large batches are bound by arithmetic, so their sizes lie close together. In a small one, padding costs nothing.
    """
    sizes = (min(batch_size, max(2, batch_size // divisor)) for divisor in _DIVISORS)
    return min((size for size in sizes if size >= count > 0), default=count)
