"""A worker process. It runs one study at a time, and has torch's global generator to itself."""

import os
import pickle
import queue
import threading
import time
import traceback
from typing import IO, Any
from urllib.error import URLError

import torch

from dawa_core.models.bundled import DEFAULT
from dawa_core.reports import run_audit
from dawa_core.support.allocator import tune_memory
from dawa_core.support.batching import is_out_of_memory
from dawa_core.support.errors import DawaError
from dawa_core.ui.startup import run_users_code
from dawa_core.views.subjects import DefenseRef, gallery_samples

STOP = "stop"
UNEXPECTED = "Something unexpected went wrong. The terminal that started DAWA Lab has the details."
_SECONDS_BETWEEN_REPORTS = 0.1


class _Stopped(BaseException):
    """Not an Exception, so that no model or attack library swallows it."""


def share_the_machine() -> None:
    """Processes that each spin on every core slow one another down many times over."""
    tune_memory()
    torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 2) // 2)))


def may_pass(error: DawaError) -> bool:
    """Whether the machine was at fault, so that the same work may succeed another time."""
    cause = error.__cause__
    # An image that cannot be decoded raises an OSError too, but one with no number.
    if isinstance(cause, OSError):
        return cause.errno is not None or isinstance(
            cause, URLError | ConnectionError | TimeoutError
        )
    return cause is not None and is_out_of_memory(cause)


def send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _take_over_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Leaves the standard streams to the model, which may print.

    On Windows, loading SciPy's libraries touches standard input, and would wait for ever behind
    our own blocked read of it.
    """
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def _listen(requests: IO[bytes], jobs: queue.Queue[bytes], stop: threading.Event) -> None:
    try:
        while True:
            message = pickle.load(requests)
            if message == STOP:
                stop.set()
            else:
                stop.clear()
                jobs.put(message)
    finally:
        os._exit(0)  # The server is gone.


def _warm_up() -> None:
    """So that the first real study is quick."""
    ref = DefenseRef(DEFAULT, DEFAULT)
    sample = gallery_samples(ref)[0]
    run_audit(ref.open(), sample.image, sample.label)


def _run(job: bytes, replies: IO[bytes], stop: threading.Event) -> tuple[str, str | None]:
    """Sends each value of the study as it comes, and returns the message that ends it."""
    reported = 0.0

    def progress(done: float, stage: str) -> None:
        nonlocal reported
        if stop.is_set():
            raise _Stopped
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            reported = time.monotonic()
            send(replies, ("progress", (done, stage)))

    try:
        run_users_code()
        study, arguments = pickle.loads(job)
        value: Any
        for value in study(*arguments, progress):
            send(replies, ("value", pickle.dumps(value)))
    except _Stopped:
        return "stopped", None
    except DawaError as error:
        return "ended" if may_pass(error) else "refused", str(error)
    except Exception:
        traceback.print_exc()
        return "ended", UNEXPECTED
    return "ended", None


def main() -> None:
    requests, replies = _take_over_pipes()
    jobs: queue.Queue[bytes] = queue.Queue()
    stop = threading.Event()
    threading.Thread(target=_listen, args=(requests, jobs, stop), daemon=True).start()
    share_the_machine()
    _warm_up()
    send(replies, ("ready", None))
    while True:
        send(replies, _run(jobs.get(), replies, stop))


if __name__ == "__main__":
    main()
