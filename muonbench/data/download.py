"""Fetching a data set's archive. Nothing half-written or unverified stays on disk."""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import IO, cast

from muonbench.errors import MuonbenchError, brief
from muonbench.store import file_digest


def _unpack(archive: Path, folder: Path) -> None:
    """The plain files of a flat archive. `extractall` has no safe filter before Python 3.11.4, as on Debian 12."""
    folder.mkdir()
    with tarfile.open(archive) as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            path = Path(member.name)
            if path.parent != Path(folder.name):
                raise tarfile.ExtractError(f"{member.name} is outside the destination")
            with (folder / path.name).open("wb") as file:
                shutil.copyfileobj(cast(IO[bytes], tar.extractfile(member)), file)


def fetch_folder(url: str, checksum: str, folder: Path) -> None:
    """Unpack `folder` from the archive at `url`, or from a copy of it that lies beside `folder`.

    `checksum` is `ALGORITHM:HEX`.
    """
    import pooch

    archive = folder.parent / url.rpartition("/")[2]
    by_hand = f"Download {url} by hand and put it in {folder.parent}, or point --data-dir at the data"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=folder.parent) as scratch:
            if archive.is_file():
                algorithm, _, expected = checksum.partition(":")
                if file_digest(archive, algorithm) != expected:
                    raise MuonbenchError(f"{archive} is incomplete or damaged: its checksum is wrong. {by_hand}")
            else:
                archive = Path(pooch.retrieve(url, checksum, archive.name, scratch, progressbar=sys.stderr.isatty()))
            _unpack(archive, Path(scratch, folder.name))
            if not any(folder.glob("*")):  # Another worker of a sweep may have fetched it meanwhile.
                Path(scratch, folder.name).rename(folder)
    except (OSError, ValueError, tarfile.TarError) as error:
        raise MuonbenchError(f"cannot fetch {folder.name} ({brief(error)}). {by_hand}") from error
