"""Jobs whose results are saved as they come, so that neither a stop nor a failure loses any."""

from collections.abc import Callable, Mapping
from typing import Any

from ..errors import MetamodelError
from ..seeds import seed_for
from ..train.rounds import Journal
from ..workers import Workers

Call = tuple[Callable[..., Any], *tuple[Any, ...]]  # a function and its arguments


def outcomes(
    run: Journal, title: str, key: object, given: object, calls: Mapping[str, Call], workers: Workers
) -> dict[str, Any]:
    """Each call's list of records, or the `MetamodelError` that it ended in.

    Each function is first passed `given`. A result that was saved under the same `key` is not computed again,
    unless one of its records is a `failure`.
    """
    stage = f"{title}-{seed_for(key, [*calls]):x}"
    done, failed = run.restore(stage)[1], dict[str, Any]()
    with run.progress.stage(title, len(calls), len(done)) as advance:
        if waiting := [name for name in calls if name not in done]:
            shared = workers.share(given)
        for name in waiting:
            workers.submit(name, calls[name][0], shared, *calls[name][1:])
        for name, outcome in workers.outcomes():
            if isinstance(outcome, MetamodelError) or any("failure" in record for record in outcome):
                failed[name] = outcome
            else:
                done[name] = outcome
                run.save(stage, {}, done)
            advance(1)
    return {name: done[name] if name in done else failed[name] for name in calls}
