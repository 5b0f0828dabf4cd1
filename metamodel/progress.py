"""Tell the user how work is going: bars with the time left on a terminal, plain lines anywhere else."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain, repeat
from pathlib import Path

_users_state = random.getstate()  # importing rich draws a random number
from rich import progress as bars  # noqa: E402
from rich.console import Console  # noqa: E402

random.setstate(_users_state)

LINE_INTERVAL = 10.0  # seconds between plain progress lines


class Progress:
    def __init__(self, log: Path | None = None, quiet: bool = False, patience: float | None = None) -> None:
        """With `patience`, nothing is shown of a stage until it has taken so many seconds."""
        self.patience = patience
        self.log, self.console = log, Console(stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True)
        self.seconds: dict[str, float] = {}

    def say(self, message: str, on_screen: bool = True) -> None:
        """A closed pipe or a full disk is no reason to stop the work."""
        with suppress(OSError, SystemExit):  # rich exits on a closed pipe
            if on_screen:
                self.console.print(message)
        with suppress(OSError):
            if self.log:
                with self.log.open("a", encoding="utf-8", errors="replace") as file:
                    file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")

    @contextmanager
    def stage(self, name: str, total: int, done: int = 0) -> Iterator[Callable[[float], None]]:
        """Yields a function to call with each amount of work finished."""
        columns = "{task.description}", bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn()
        on_terminal, started, over = self.console.is_terminal, time.monotonic(), threading.Event()
        bar = bars.Progress(
            *columns, console=self.console, transient=True, disable=not on_terminal, speed_estimate_period=600
        )
        task = bar.add_task(name, total=total, completed=done)

        def keep_reporting() -> None:
            """In a thread, so that a stage that is waiting for its workers says so too."""
            waits = chain([self.patience or LINE_INTERVAL], repeat(LINE_INTERVAL))
            while not over.wait(next(waits)):
                taken, finished = time.monotonic() - started, bar.tasks[0].completed
                if finished <= done and round(taken / LINE_INTERVAL) % 3 == 0:  # a first piece often takes a while
                    self.say(f"{name}: nothing has finished after {taken:.0f} s; still waiting", not on_terminal)
                elif done < finished < total:
                    left = taken * (total - finished) / (finished - done)
                    self.say(f"{name}: {finished / total:.0%}, about {left:.0f} s left", not on_terminal)

        if done:
            self.say(f"{name}: resuming at {done / total:.0%}")
        threading.Thread(target=keep_reporting, daemon=True).start()
        try:
            with bar if on_terminal else nullcontext():
                yield partial(bar.advance, task)
        finally:
            over.set()
        self.seconds[name] = round(time.monotonic() - started, 1)
        self.say(f"{name}: done in {self.seconds[name]:.0f} s", self.seconds[name] >= (self.patience or 0))
