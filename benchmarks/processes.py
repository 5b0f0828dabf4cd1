"""The time and memory of a Python command."""

import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

import psutil

INTERVAL = 1.0  # seconds between two looks at the memory


def measure(*words: str, **options: Any) -> tuple[float, float]:
    """Seconds; and the most MB that it and its descendants held together, counting shared pages once on Linux."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, *words], stdout=subprocess.DEVNULL, **options) as process:
        while process.poll() is None:
            with suppress(psutil.Error):  # one of them has just ended
                held = [each.memory_full_info() for each in (process, *process.children(recursive=True))]
                peak = max(peak, sum(getattr(memory, "pss", memory.rss) for memory in held))
            time.sleep(INTERVAL)
    if process.returncode:
        raise SystemExit(f"python {' '.join(words)} failed")
    return time.perf_counter() - start, peak / 1e6
