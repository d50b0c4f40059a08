import logging
import os
import pty
import signal
import termios
import threading
import warnings

import numpy as np
import pytest
from leaks import run, start

import trainmap as tm

LOCAL = ["processes", "threads", "serial"]
log = logging.getLogger("analysis")
SOURCE = tm.trains(np.arange(50), train_ids=np.arange(50) + 100)


@pytest.mark.parametrize("backend", LOCAL)
@pytest.mark.parametrize("verb", ["map", "reduce"])
def test_each_record_arrives_once_with_its_train(caplog, backend, verb):
    def kernel(index, train_id, data):
        log.warning("train %d on %d", train_id, tm.worker_id(), extra={"lock": threading.Lock()})
        log.debug("below the level")
        return data

    if verb == "map":
        tm.map(kernel, SOURCE, workers=2, backend=backend)
    else:
        tm.reduce({"s": tm.Sum()}, SOURCE.apply(kernel), workers=2, backend=backend)
    assert sorted(record.train_id for record in caplog.records) == list(range(100, 150))
    assert all(r.getMessage() == f"train {r.train_id} on {r.worker}" for r in caplog.records)


def test_a_logger_with_its_own_file_gets_each_line_once(tmp_path):
    private = logging.getLogger("analysis.private")
    private.propagate = False
    private.addHandler(handler := logging.FileHandler(tmp_path / "log"))

    def kernel(index, train_id, data):
        try:
            raise KeyError(index)
        except KeyError:
            private.exception("failed")

    try:
        tm.map(kernel, SOURCE, workers=2)
    finally:
        private.removeHandler(handler)
        handler.close()
    text = (tmp_path / "log").read_text()
    assert text.count("failed\n") == text.count("KeyError: ") == 50


def test_the_last_record_before_a_crash_arrives(caplog):
    def kernel(index, train_id, data):
        if index == 7:
            log.error("last words")
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(tm.WorkerDied):
        tm.map(kernel, SOURCE)
    assert [(record.message, record.train_id) for record in caplog.records] == [("last words", 107)]


@pytest.mark.parametrize("backend", LOCAL)
def test_warnings_follow_the_callers_filters(backend):
    def kernel(index, train_id, data):
        warnings.warn("odd", FutureWarning, stacklevel=1)

    for action, count in (("always", 50), ("default", 1), ("ignore", 0)):
        with warnings.catch_warnings(record=True, action=action) as caught:
            tm.map(kernel, SOURCE, workers=2, backend=backend)
        caught = [warning for warning in caught if warning.category is FutureWarning]
        assert len({warning.message.train_id for warning in caught}) == len(caught) == count
        assert all(f"train {w.message.train_id})" in str(w.message) for w in caught)
    with (
        warnings.catch_warnings(action="error", category=FutureWarning),
        pytest.raises(FutureWarning),
    ):
        tm.map(kernel, SOURCE, backend=backend)


def test_multiprocessing_logging_loses_nothing(tmp_path):
    out, _ = run(
        """
        import logging, multiprocessing, sys
        import multiprocessing_logging, trainmap as tm
        multiprocessing.set_start_method("fork")
        logging.basicConfig(filename=sys.argv[1], level="INFO", format="%(message)s")
        multiprocessing_logging.install_mp_handler()
        def kernel(index, train_id, data):
            logging.info("kernel")
            if index % 250 == 0:
                child = multiprocessing.Process(target=logging.info, args=("child",))
                child.start()
                child.join()
        tm.map(kernel, range(1000), workers=3)
        print(open(sys.argv[1]).read().count("kernel"))
        """,
        tmp_path / "log",
    )
    assert out == "1000\n" and (tmp_path / "log").read_text().count("child") == 4


LONG_WORK = """
    import logging, time
    import trainmap as tm
    logging.basicConfig()
    def kernel(index, train_id, data):
        time.sleep(0.05)
        if index == 35:
            logging.warning("note")
    tm.map(kernel, range(40), workers=1)
"""


def test_the_bar_shows_in_a_terminal_and_gives_way_to_records():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    with start(LONG_WORK, stderr=theirs) as program:
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # The terminal has been closed.
            pass
        os.close(ours)
    assert program.returncode == 0 and b"40/40" in shown
    assert b"WARNING:root:note" in shown.replace(b"\r", b"\n").split(b"\n")


def test_the_bar_stays_out_of_log_files():
    assert run(LONG_WORK) == ("", "WARNING:root:note\n")


def test_progress_can_be_a_function():
    calls = []
    tm.reduce({"s": tm.Sum()}, SOURCE, progress=lambda *call: calls.append(call))
    assert calls == sorted(calls) and calls[-1] == (50, 50)
