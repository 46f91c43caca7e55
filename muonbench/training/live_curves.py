"""The metrics log as TensorBoard's event files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from muonbench.errors import from_extra


def require_tensorboard() -> Any:
    return from_extra("torch.utils.tensorboard", "tensorboard", "--tensorboard needs")


@contextmanager
def tensorboard_callback(folder: Path, earlier: list[dict[str, Any]]) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Writes the `earlier` rows of a resumed run first, in place of whatever its last process had got to."""
    with require_tensorboard().SummaryWriter(str(folder), purge_step=0) as writer:

        def write(row: dict[str, Any]) -> None:
            for name, value in row.items():
                if isinstance(value, int | float):
                    writer.add_scalar(name, value, row["epoch"])
            writer.flush()

        for row in earlier:
            write(row)
        yield write
