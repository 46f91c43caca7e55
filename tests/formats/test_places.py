"""What people publish names none of their folders, and still works for them."""

import shutil
from pathlib import Path

import pytest

from muonbench.formats.places import hidden, revealed
from muonbench.privacy import without_folders
from tests.toys import image_folder, saved

NET = "import torch\ndef build(): return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 4))"


def test_no_published_file_names_a_private_folder_or_a_skipped_file(tmp_path, cli, refused, monkeypatch):
    home = tmp_path / "ada-lovelace"
    photos = image_folder(home / "photos")
    (photos / "test" / "class-0" / "john_doe.txt").write_text("")
    (home / "net.py").write_text(NET)
    own = ["--trust-code", "--dataset", photos, "--image-size", 8, "--eps", "linf=0.1"]
    assert "net.py" in cli("import", f"{home}/net.py:build", *own, "--channels", 1, "--out", home / "m").stdout
    flags = ["--optimizer", "sgd", "--norms", "none", "--epochs", 1, "--workers", 0, "--out", home / "run"]
    cli("train", "--init", home / "m", *own, *flags)
    for model in (home / "m", home / "run" / "best"):
        cli("attack", model, "--trust-code", "--attack", "pgd:steps=1", "--out", f"public/{model.name}.json")
        shutil.copytree(model, f"public/models/{model.name}")
    (tmp_path / "public" / "broken.json").write_text("{")
    cli("show", "public/m.json", "--trust-code", "--out", "public/page")
    for suffix in ("md", "html", "json"):
        cli("report", tmp_path / "public", "--out", f"public/report.{suffix}")
    for path in (*filter(Path.is_file, Path("public").rglob("*")), home / "run" / "run.json"):
        assert not any(word.encode() in path.read_bytes() for word in ("ada-lovelace", "john", str(tmp_path))), path

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "someone-else"))
    words = ["attack", "public/models/m", "--trust-code", "--attack", "pgd:steps=1", "--out", "public/m.json"]
    refused("with --dataset or --data-dir", *words)
    assert "already done" in cli(*words, "--data-dir", home).stderr
    assert "already done" in cli("train", "--init", home / "m", *own, *flags).stderr


def test_a_path_is_revealed_only_once_it_is_remembered():
    table = {"a": {"b": "/home/ada/some photos"}, "c": "relative/path", "d": 3}
    assert revealed(hidden(table)) == hidden(table) != table and "ada" not in str(hidden(table))
    assert revealed(hidden(table, remember=True)) == table


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("No such file: '/srv/ada/w.pt'", "No such file: 'w.pt'"),
        (r"at C:\Users\ada\net.py, line 3", "at net.py, line 3"),
        ("L∞ 8/255 in best/ or a/b/c; see https://example.org/a/b", None),
    ],
)
def test_messages_keep_only_the_names_of_files(text, public):
    assert without_folders(text) == (public or text)
    assert "ada" not in saved("r.json", warnings=[text]).read_text()
