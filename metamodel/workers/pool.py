"""The pool that the pipeline submits its jobs to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any

from metamodel.errors import MetamodelError
from metamodel.workers import launcher
from metamodel.workers.backends import Backend, InProcess, OnRay
from metamodel.workers.job import Shared, pack, unpack


class Workers:
    """Runs named, stateless jobs. Made by `open_workers`."""

    def __init__(self, start: Callable[[], Backend]) -> None:
        self._start = start
        self._backend: Backend | None = None
        self._pending: dict[str, Any] = {}  # name -> the backend's handle, in submission order
        self._closed = False

    def share(self, value: Any) -> Shared:
        """Store `value` once for many jobs. Pass what this returns to `submit` as a top-level argument."""
        return Shared(self._started().store(pack(value)))

    def submit(self, name: str, function: Callable[..., Any], *args: Any) -> None:
        """Queue `function(*args)`. Its result, or its error, comes back under `name`."""
        if name in self._pending:
            raise MetamodelError(f"a job named '{name}' is already pending")
        packed = [arg.stored if isinstance(arg, Shared) else pack(arg) for arg in (function, *args)]
        self._pending[name] = self._started().submit(name, packed)

    def results(self, wait: bool = True) -> Iterator[tuple[str, Any]]:
        """Yield (name, result) as jobs finish, until none is pending. More may be submitted meanwhile.

        Without `wait`, only the jobs that have already finished.
        """
        for name, outcome in self.outcomes(wait):
            if isinstance(outcome, MetamodelError):
                raise outcome
            yield name, outcome

    def outcomes(self, wait: bool = True) -> Iterator[tuple[str, Any]]:
        """As `results`, but a job that failed yields its error, and the others go on."""
        while self._pending:
            backend = self._started()
            if (name := backend.next_ready(self._pending, wait)) is None:
                return
            try:
                outcome = unpack(backend.fetch(name, self._pending.pop(name)))
            except MetamodelError as error:
                outcome = error
            yield name, outcome

    def _started(self) -> Backend:
        # Without this, a Ray call after shutdown would start Ray anew, and not through the launcher.
        if self._closed:
            raise RuntimeError("these workers are closed")
        if self._backend is None:
            self._backend = self._start()
        return self._backend

    def _close(self) -> None:
        self._closed = True


@contextmanager
def open_workers(count: int, address: str | None = None, modules: Sequence[str] = ()) -> Iterator[Workers]:
    """Workers on the cluster at `address`, or else `count` embedded ones; 0 means this process.

    Ray is not touched until the first `share` or `submit`. `modules` names modules or packages to send
    to a cluster's nodes; embedded workers import whatever this process can.
    """
    if not isinstance(count, Integral) or count < 0:
        raise MetamodelError(f"the number of workers must be 0 or more, not {count!r}")
    if address is not None:
        launcher.check_address(address)  # now, not after hours of training
    elif count:
        launcher.check_local_start()

    with ExitStack() as stack:

        def start() -> Backend:
            if address is not None:
                return OnRay(stack.enter_context(launcher.joined(address, modules)))
            if count > 0:
                return OnRay(stack.enter_context(launcher.embedded(count)))
            return InProcess()

        workers = Workers(start)
        try:
            yield workers
        finally:
            workers._close()
