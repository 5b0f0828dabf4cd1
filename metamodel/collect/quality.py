"""Logs of one quality, cut from the collector's by checkpoint."""

from typing import NamedTuple

import torch

from ..config import Quality
from ..data.logs import Logs, Transitions
from .sac import SacJob


class Cut(NamedTuple):
    logs: Logs
    stages: list[int]
    """The checkpoints that made those logs."""


def cut_by_quality(logs: Logs, job: SacJob, quality: Quality) -> Cut:
    """Each quality has one checkpoint's worth of rows.

    `random` is the first checkpoint's, `expert` the last one's, and `medium` that of the one between them whose
    returns are nearest to half way. `mixed` takes a third from each of those.
    """
    if quality == "all":
        return Cut(logs, list(range(job.stages)))
    length = logs.data.size // (len(job.env_tasks) * job.stages)  # under the job's own, if it levelled off
    rows = Transitions(*(column.unflatten(0, (-1, job.stages, length)) for column in logs.data))
    returns = rows.reward.sum((0, 2)) / (rows.terminated | rows.truncated).sum((0, 2))
    medium = 1 + int((returns[1:-1] - (returns[0] + returns[-1]) / 2).abs().argmin())
    named = {"random": 0, "medium": medium, "expert": job.stages - 1}
    stages = list(named.values()) if quality == "mixed" else [named[quality]]

    time = torch.arange(length)
    part = time * len(stages) // length
    kept = rows.rows((slice(None), torch.tensor(stages)[part], time))
    is_cut = torch.cat([part.diff() > 0, torch.tensor([True])])
    kept = kept._replace(truncated=(kept.truncated | is_cut) & ~kept.terminated)
    return Cut(Logs(Transitions(*(column.flatten(0, 1) for column in kept)), logs.offsets // job.stages), stages)
