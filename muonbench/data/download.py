"""Fetching a data set's archive. Nothing half-written or unverified stays on disk."""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import IO, cast

from muonbench import __version__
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


def _download(url: str, checksum: str, archive: Path) -> None:
    """Some hosts, as Zenodo, refuse the User-Agent that the requests library sends by default."""
    import pooch

    headers = {"User-Agent": f"muonbench/{__version__}"}
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), headers=headers)
    pooch.retrieve(url, checksum, archive.name, archive.parent, downloader=downloader)


def _put_in_place(unpacked: Path, folder: Path) -> None:
    """A new `folder` appears whole. One that exists gets the files that it lacks, and keeps its own."""
    if not folder.exists():
        try:
            unpacked.rename(folder)
            return
        except OSError:
            if not folder.is_dir():  # Else another worker of a sweep has fetched it meanwhile.
                raise
    # Windows renames onto no folder, not even an empty one, and no system onto a link or a mount point.
    for file in unpacked.iterdir():
        if not (folder / file.name).exists():
            file.replace(folder / file.name)


def fetch_folder(url: str, checksum: str, folder: Path) -> None:
    """Unpack `folder` from the archive at `url`, or from a copy of it that lies beside `folder`.

    `checksum` is `ALGORITHM:HEX`.
    """
    archive = folder.parent / url.rpartition("/")[2]
    by_hand = f"Download {url} by hand and put it in {folder.parent}, or point --data-dir at the data"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        home = folder if folder.is_dir() else folder.parent  # A folder that exists may lie on another drive.
        with tempfile.TemporaryDirectory(prefix=".download-", dir=home) as scratch:
            if archive.is_file():
                algorithm, _, expected = checksum.partition(":")
                if file_digest(archive, algorithm) != expected:
                    raise MuonbenchError(f"{archive} is incomplete or damaged: its checksum is wrong. {by_hand}")
            else:
                archive = Path(scratch, archive.name)
                _download(url, checksum, archive)
            _unpack(archive, Path(scratch, folder.name))
            _put_in_place(Path(scratch, folder.name), folder)
    except (OSError, ValueError, tarfile.TarError) as error:
        raise MuonbenchError(f"cannot fetch {folder.name} ({brief(error)}). {by_hand}") from error
