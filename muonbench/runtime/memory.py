"""How many images go through a model at once."""

import torch


def default_batch_size(shape: tuple[int, int, int], device: torch.device) -> int:
    """256 CIFAR images or 16 ImageNet ones on a CPU, and four times that on an accelerator."""
    return max(16, min(256, 256 * 3072 // (shape[0] * shape[1] * shape[2]))) * (1 if device.type == "cpu" else 4)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in ("out of memory", "can't allocate memory")
    )
