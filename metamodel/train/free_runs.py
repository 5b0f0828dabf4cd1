"""What a model with history adds to its training: runs on its own predictions, and a linear rival."""

from copy import deepcopy

import torch
from torch import Tensor

from ..adapt.held_out import LONGEST, errors_of_no_change, free_run_errors, overall, runs_better
from ..data.sampler import Sampler, Spans
from ..model.linear import LinearModel
from ..model.world import WorldModel

FREE_UPDATES, RUNS, AHEAD = 800, 24, 48  # the last so many updates each have so many runs, of up to so many steps


def steps_ahead(update: int, updates: int, is_trained: bool) -> int:
    """For an untrained model, the runs grow through the first half of those updates."""
    gone = 1 - (updates - update) / min(updates, FREE_UPDATES)
    return AHEAD if is_trained and gone > 0 else min(AHEAD, int(2 * gone * AHEAD))


@torch.no_grad()
def became_linear(world: WorldModel, linear: LinearModel, sampler: Sampler, tasks: Tensor, z: Tensor) -> bool:
    """The linear model takes the network's place, if it can predict a free run in these tasks and the network does no
    better. A drift may take longer to show than any held-out block, so whole episodes are run too."""
    logs, rival = sampler.logs, deepcopy(world)
    held_out, whole = (
        logs.data.rows(spans.runs(tasks, LONGEST)) for spans in (sampler.held_out, Spans.of(logs, *logs.episodes))
    )
    rival.dynamics.become_linear(linear.weights, linear.noise)

    def errors(model: WorldModel) -> Tensor:
        short, long = (free_run_errors(model.at(z), rows) for rows in (held_out, whole))
        return overall(torch.cat([short, long[:, -1:]], dim=1), 0)

    theirs, of_no_change = errors(rival), overall(errors_of_no_change(world.domain, whole)[:, -1])
    if theirs[-1] > of_no_change / 2 or runs_better(errors(world), theirs):
        return False
    world.load_state_dict(rival.state_dict())
    return True
