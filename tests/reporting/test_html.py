"""The HTML report in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.toys import saved

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
USER = """<pre id="seen"></pre><script>
addEventListener("load", () => {
  const table = document.querySelector("table"), filter = document.getElementById("filter"), seen = {};
  const names = () => [...table.tBodies[0].rows].filter(r => r.offsetHeight).map(r => r.cells[1].textContent);
  const click = text => [...table.querySelectorAll("th button")].find(b => b.textContent === text).click();
  seen.first = names();
  click("Clean"); seen.clean = names();
  click("Clean"); seen.reversed = names();
  filter.value = "SGD best"; filter.dispatchEvent(new Event("input")); seen.filtered = names();
  seen.images = [...document.images].map(image => image.naturalWidth);
  seen.fetched = performance.getEntriesByType("resource").length;
  seen.title = document.title;
  document.getElementById("seen").textContent = JSON.stringify(seen);
});
</script>"""


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_sorts_filters_and_needs_no_other_file(cli, tmp_path):
    hostile = "<script>document.title = 1</script>"
    for name, optimizer, robust, correct in (
        ("a", "muon", 90, 95),
        ("b", "sgd", 80, 1000),
        (hostile, "adamw", 70, 800),
    ):
        saved(f"results/{optimizer}.json", name, robust, correct=correct, optimizer=optimizer)
    cli("report", "--out", "report.html")
    page = Path("report.html")
    page.write_text(page.read_text().replace("</body>", USER + "</body>"))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (os.getuid() == 0)
    command = [BROWSER, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.resolve().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r'<pre id="seen">(.*?)</pre>', dom)[1]))
    a, b, c = (f"{name} (best)" for name in ("a", "b", hostile))
    assert (seen["first"], seen["clean"], seen["reversed"], seen["filtered"]) == ([a, b, c], [b, c, a], [a, c, b], [b])
    assert (
        len(seen["images"]) == 4 and all(seen["images"]) and (seen["fetched"], seen["title"]) == (0, "muonbench report")
    )
