"""A runtime in a child process, so that its crash or its hang is an error like any other."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from bnfold.arrays import Array, Arrays
from bnfold.errors import CannotRun
from bnfold.targets.adapters import TARGETS, Call, Loading

# For one answer, and so much more for each byte of the model's files.
SECONDS, _SECONDS_PER_BYTE = 120.0, 1e-6


class Child:
    def __init__(self, runtime: str, file: Loading) -> None:
        folder = file.path.parent
        self._log = folder / "runtime.log"
        self._seconds = SECONDS + _SECONDS_PER_BYTE * sum(
            p.stat().st_size for p in folder.iterdir()
        )
        self._opening, self._has_timed_out = (runtime, file), False
        # The child finds its modules where this process does, from another folder.
        paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=folder,
                env=os.environ | {"PYTHONPATH": paths},
                start_new_session=True,
            )

    def run(self, feed: Arrays) -> list[Array]:
        return self._ask(feed)

    def time_again(self) -> float:
        """The seconds that the last input takes, as measured in the child."""
        return self._ask(None)

    def close(self) -> None:
        self._kill()
        self._process.communicate()

    def _kill(self) -> None:
        """With any converter that it has started."""
        if self._process.poll() is None and hasattr(os, "killpg"):
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def _give_up(self) -> None:
        self._has_timed_out = True
        self._kill()

    def _ask(self, feed: Arrays | None) -> Any:
        process, timer = self._process, threading.Timer(self._seconds, self._give_up)
        assert process.stdin and process.stdout
        logged = self._log.stat().st_size
        timer.start()
        try:
            pickle.dump((*self._opening, feed), process.stdin)
            process.stdin.flush()
            failure, answer = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            failure = f"it crashes, with status {process.wait()}"
            if self._has_timed_out:
                failure = f"it gives no answer within {self._seconds:.0f} seconds"
        finally:
            timer.cancel()
        if failure:
            # Some runtimes name the operator in their log alone.
            said = self._log.read_bytes()[logged:].decode(errors="replace").splitlines()[:1]
            raise CannotRun("; ".join(" ".join(text.split())[-400:] for text in (failure, *said)))
        return answer


def _serve() -> None:
    # What a runtime prints must not mix with the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    call: Call | None = None
    last: Arrays = {}
    # It ends when its parent closes the pipe, or kills it.
    while True:
        runtime, file, feed = pickle.load(sys.stdin.buffer)
        last = feed or last
        try:
            call = call or TARGETS[runtime].load(file)
            start = time.perf_counter()
            results = call(last)
            answer: object = None, results if feed else time.perf_counter() - start
        except Exception as error:
            answer = str(error).replace(f"{file.path.parent}{os.sep}", "") or repr(error), None
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
