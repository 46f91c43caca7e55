import logging
import threading
from contextlib import suppress

from muonbench.runtime import progress_bar


def test_a_log_gets_lines_of_progress_until_the_work_ends(monkeypatch, caplog):
    monkeypatch.setattr(progress_bar, "LINE_SECONDS", 0.001)
    monkeypatch.setattr(progress_bar.sys.stderr, "isatty", lambda: False)
    asked, threads = threading.Event(), threading.enumerate()

    def state():
        asked.set()
        return "L1 12: race", 3, 8

    with caplog.at_level(logging.INFO, "muonbench"), suppress(KeyboardInterrupt), progress_bar.progress_bar(state):
        assert asked.wait(60)
        raise KeyboardInterrupt
    assert caplog.messages[0].startswith("About 37% done after 0:") and caplog.messages[0].endswith("L1 12: race")
    assert set(threading.enumerate()) <= set(threads)


def test_nothing_watches_the_work_when_messages_are_not_wanted(caplog):
    threads = threading.enumerate()
    with caplog.at_level(logging.WARNING, "muonbench"), progress_bar.progress_bar(lambda: ("race", 3, 8)):
        assert set(threading.enumerate()) <= set(threads)
