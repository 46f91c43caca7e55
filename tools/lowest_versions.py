"""Print a constraints file for pip that holds each dependency at the lowest version that pyproject.toml admits."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
    extras = [requirement for extra in project["optional-dependencies"].values() for requirement in extra]
    for requirement in dict.fromkeys([*project["dependencies"], *extras]):
        if floor := re.match(r"([\w-]+)>=([\d.]+)", requirement):
            print(f"{floor[1]}=={floor[2]}")
