"""Make docs/page.png: the top of the page that the README's first commands write. It needs Chromium."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

ROOT = Path(__file__).parents[1]
PICTURE = ROOT / "docs" / "page.png"
_WIDTH = 1000
_HEIGHT = 670
_BROWSER_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
    " --disable-sync --hide-scrollbars --force-device-scale-factor=1.5"
)


def _first_commands() -> list[list[str]]:
    block = (ROOT / "README.md").read_text("utf-8").partition("```sh\n")[2].partition("```")[0]
    return [shlex.split(line) for line in block.splitlines()]


def main() -> None:
    browser = shutil.which("chromium") or shutil.which("google-chrome") or sys.exit("Install Chromium first.")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(ROOT / "checkpoints" / "reference", folder / "checkpoints" / "reference")
        for words in _first_commands():
            subprocess.run([sys.executable, "-m", *words], cwd=folder, check=True)
        screenshot = folder / "page.png"
        flags = [*_BROWSER_FLAGS.split(), *["--no-sandbox"] * is_root, f"--user-data-dir={folder / 'profile'}"]
        flags += [f"--window-size={_WIDTH},{_HEIGHT}", f"--screenshot={screenshot}"]
        subprocess.run([browser, *flags, (folder / "page" / "index.html").as_uri()], check=True, capture_output=True)
        Image.open(screenshot).convert("RGB").save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
