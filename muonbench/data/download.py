"""Fetching a data set's archive. Nothing half-written or unverified stays on disk."""

import http.client
import shutil
import tarfile
import tempfile
import urllib.request
from pathlib import Path
from typing import IO, cast

from tqdm import tqdm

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
    algorithm, _, expected = checksum.partition(":")
    archive = folder.parent / url.rpartition("/")[2]
    by_hand = f"Download {url} by hand and put it in {folder.parent}, or point --data-dir at the data"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".download-", dir=folder.parent) as scratch:
            source: object = archive
            if not archive.is_file():
                source, archive = f"the download of {url}", Path(scratch, archive.name)
                with (
                    urllib.request.urlopen(url, timeout=30) as response,
                    archive.open("wb") as file,
                    tqdm.wrapattr(response, "read", response.length, desc=archive.name, disable=None) as stream,
                ):
                    shutil.copyfileobj(stream, file)
            if file_digest(archive, algorithm) != expected:
                raise MuonbenchError(f"{source} is incomplete or damaged: its checksum is wrong. {by_hand}")
            _unpack(archive, Path(scratch, folder.name))
            if not any(folder.glob("*")):  # Another worker of a sweep may have fetched it meanwhile.
                Path(scratch, folder.name).rename(folder)
    except (OSError, http.client.HTTPException, tarfile.TarError) as error:
        raise MuonbenchError(f"cannot fetch {folder.name} ({brief(error)}). {by_hand}") from error
