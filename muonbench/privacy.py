"""Text that is fit to publish. An absolute path names its owner and their projects, so only its last name is kept."""

import os
import re

_ROOT = r"(?:[A-Za-z]:[\\/]|/)"
_PATH_START = re.compile(rf"(?<![\w.:/\\~\]<+-]){_ROOT}(?=[^\s/\\])")
"""What stands before it rules out a fraction, a web address, a closing tag and base64."""
_FOLDER_NAME = re.compile(r"[^\n/\\]{1,255}[/\\]+" if os.sep == "\\" else r"[^\n/]{1,255}/+")
_QUOTED_FOLDERS = re.compile(rf"""(?<=(['"])){_ROOT}(?:(?:(?!\1)[^\n/\\])+[/\\]+)+(?=(?:(?!\1)[^\n/\\])*\1)""")
_UNBROKEN_FOLDERS = re.compile(r"""(?:[^\s'"/\\]+[/\\]+)+""")


def _end_of_real_folders(text: str, root: re.Match[str]) -> int | None:
    """Only the file system can tell where a name with spaces ends. None if no folder follows `root`."""
    end = None
    while name := _FOLDER_NAME.match(text, end or root.end()):
        if not os.path.isdir(text[root.start() : name.end()]):
            break
        end = name.end()
    return end


def _without_paths(text: str, missing_too: bool) -> str:
    pieces = []
    position = 0
    while root := _PATH_START.search(text, position):
        end = _end_of_real_folders(text, root)
        if missing_too and (further := _UNBROKEN_FOLDERS.match(text, end or root.end())):
            end = further.end()
        pieces.append(text[position : root.start() if end else root.end()])
        position = end or root.end()
    return "".join(pieces) + text[position:]


def without_real_folders(document: str) -> str:
    """`document` without the absolute folders that exist on this machine. That leaves markup and data as they are."""
    return _without_paths(document, missing_too=False)


def without_folders(message: str) -> str:
    """`message` with only the last name of each absolute path in it, whether that path exists here or not."""
    return _without_paths(_QUOTED_FOLDERS.sub("", message), missing_too=True)
