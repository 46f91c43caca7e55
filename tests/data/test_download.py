"""Downloads, from a server of our own on the loopback interface."""

import hashlib
import io
import os
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from muonbench import MuonbenchError, __version__
from muonbench.data.cifar import CIFAR10


def archive(name="cifar-10-batches-bin/test_batch.bin"):
    content, packed = bytes([7] * 3073), io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        folder, member = tarfile.TarInfo("cifar-10-batches-bin"), tarfile.TarInfo(name)
        folder.type = tarfile.DIRTYPE
        tar.addfile(folder)
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.server.agent = self.headers["User-Agent"]
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(self.server.length or len(self.server.body)))
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as own:
        vars(own).update(status=200, body=archive(), length=None, requests=0)
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        yield own
        own.shutdown()


def cifar_at(server):
    url, checksum = f"http://127.0.0.1:{server.server_port}/c.tar.gz", hashlib.md5(server.body).hexdigest()
    return replace(CIFAR10, url=url, checksum=f"md5:{checksum}", rows={"test": 1})


def test_the_checksum_is_the_one_published_for_the_toronto_archive():
    """Mirrors repack the archive, so their checksums are not this URL's."""
    assert CIFAR10.url == "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
    assert CIFAR10.checksum == "md5:c32a1d4ab5d03f1284b67883e8d87530"


def test_absent_data_is_downloaded_once(server):
    for _ in range(2):
        assert cifar_at(server).read(Path("data"), "test").images.labels.tolist() == [7]
    assert server.requests == 1 and [path.name for path in Path("data").iterdir()] == ["cifar-10-batches-bin"]


def test_a_download_names_muonbench_as_its_agent(server):
    cifar_at(server).read(Path("data"), "test")
    assert server.agent == f"muonbench/{__version__}"


@pytest.mark.parametrize("existing", ["empty", "with a stray file", "a link"])
def test_a_folder_that_exists_is_filled_under_windows_rule_for_renaming(existing, server, monkeypatch):
    rename = os.rename

    def as_on_windows(source, target):
        if os.path.lexists(target):
            raise FileExistsError(target)
        rename(source, target)

    monkeypatch.setattr(os, "rename", as_on_windows)
    folder = Path("cifar-10-batches-bin")
    if existing == "a link":
        Path("elsewhere").mkdir()
        folder.symlink_to("elsewhere")
    else:
        folder.mkdir()
    stray = [".DS_Store"] if existing == "with a stray file" else []
    for name in stray:
        (folder / name).touch()
    assert cifar_at(server).read(Path(), "test").images.labels.tolist() == [7]
    assert sorted(os.listdir(folder)) == [*stray, "test_batch.bin"]


def test_an_archive_put_there_by_hand_is_used(server):
    Path("c.tar.gz").write_bytes(server.body)
    assert cifar_at(server).read(Path(), "test").images.labels.tolist() == [7] and server.requests == 0


@pytest.mark.parametrize(
    "fault", [{"status": 404}, {"body": b"<html>Sign in</html>"}, {"body": archive()[:40], "length": len(archive())}]
)
def test_a_failed_download_says_where_to_put_the_file_and_keeps_nothing(server, fault):
    cifar = cifar_at(server)
    vars(server).update(fault)
    with pytest.raises(MuonbenchError, match="by hand and put it in data"):
        cifar.read(Path("data"), "test")
    assert list(Path("data").iterdir()) == []


def test_no_network(server, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("Network is unreachable")

    monkeypatch.setattr("requests.get", unreachable)
    with pytest.raises(MuonbenchError, match="unreachable.*by hand"):
        cifar_at(server).read(Path("data"), "test")


@pytest.mark.parametrize("name", ["../../escaped", "cifar-10-batches-bin/../../../escaped", "{home}/escaped"])
def test_a_path_in_an_archive_cannot_leave_its_folder(name, server):
    server.body = archive(name.format(home=Path.cwd()))
    with pytest.raises(MuonbenchError, match="outside the destination"):
        cifar_at(server).read(Path("data"), "test")
    assert not list(Path().rglob("escaped"))
