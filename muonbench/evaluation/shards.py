"""Finished blocks of work. A shard is written once, whole, and never changed."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from muonbench.arena.ledger import Ledger
from muonbench.checkpoint import load_state, save_state
from muonbench.errors import MuonbenchError
from muonbench.store import digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shard:
    """What one stage did to one block of samples."""

    ids: Tensor
    ledger: Ledger
    """With a row for each of `ids`."""
    forwards: int
    backwards: int
    seconds: float
    points: Tensor | None = None
    """The counterexamples of the fooled samples, if they are kept."""
    error: str = ""
    not_run: bool = False


class ShardStore:
    """Values by key and name: files under `folder`, or memory without one."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._memory: dict[str, dict[str, Any]] = {}

    def put(self, key: Any, name: str, value: Any) -> None:
        if self.folder is None:
            self._memory.setdefault(digest(key), {})[name] = value
        else:
            save_state(self.folder / digest(key)[:20] / f"{name}.safetensors", value)

    def get(self, key: Any, name: str) -> Any:
        """None if it is absent or damaged: either way the work is done again."""
        if self.folder is None:
            return self._memory.get(digest(key), {}).get(name)
        path = self.folder / digest(key)[:20] / f"{name}.safetensors"
        try:
            return load_state(path) if path.is_file() else None
        except MuonbenchError as error:
            log.warning("%s. Its work will be done again.", error)
            path.unlink(missing_ok=True)
            return None

    def names(self, key: Any) -> list[str]:
        if self.folder is None:
            return sorted(self._memory.get(digest(key), {}))
        return sorted(path.stem for path in (self.folder / digest(key)[:20]).glob("*.safetensors"))

    def put_shard(self, key: Any, shard: Shard) -> None:
        name = f"{int(shard.ids[0]):08d}-{digest(shard.ids.tolist())[:8]}"
        self.put(key, name, vars(shard) | {"ledger": shard.ledger.state_dict()})

    def shards(self, key: Any, points: bool = False) -> Iterator[Shard]:
        """One at a time, as their counterexamples together may not fit in memory."""
        for name in self.names(key):
            if (stored := self.get(key, name)) is not None:
                shard = Shard(**stored | {"ledger": Ledger.from_state_dict(stored["ledger"])})
                yield shard if points else replace(shard, points=None)
