"""Find out, in the corrected model, how to act in a task that the policy was not trained for.

1. Try the policy as it is, told of other tasks (strategy optimisation; Yu et al., 2019).
2. Improve the best of those by SAC on rollouts, as in MBPO (Janner et al., 2019), held near where it began.
3. If it still does poorly, try planning without it.

Each is kept only if it clearly earns more than what came before, on rollouts that did not choose it.
"""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..config import Config
from ..data.logs import Logs
from ..data.sampler import episode_returns
from ..model.task_space import TaskSpace
from ..planners.dyna import learn_from, n_step_batch
from ..planners.policy import Agent
from ..planners.sac import SAC, Batch
from ..planners.settings import LearnerSettings
from ..planners.team import Team
from ..progress import Progress
from .controller import Controller, WiredPolicy
from .dynamics import TaskDynamics
from .evidence import STEPS, is_clear, model_returns

NEAREST_TASKS = 4
TRIALS, PLANNED_TRIALS = 16, 2  # rollouts in each member, of a policy and of a planner
ROUND, ROLLOUTS, N_STEP = 250, 600, 3  # updates; and the rollouts that they learn from
FIRMEST = 30.0  # the most of the offline cloning weight that carries over
NEW_REWARD_UPDATES, NEW_REWARD_RATE = 4, 3  # factors on the updates and the learning rate, for critics that start anew


@dataclass
class Practice:
    """In one task. `cloning` is the weight that the policy was trained with."""

    dynamics: TaskDynamics
    space: TaskSpace
    memory: Logs
    config: Config
    cloning: float
    generator: torch.Generator

    def __post_init__(self) -> None:
        self.estimate, self.domain = self.dynamics.estimates[0], self.dynamics.world.domain
        # The policy knows the logs. In a mirrored task, these are the states that look like them.
        self.logged = self.memory.data.obs @ torch.linalg.inv(self.domain.obs_maps[self.estimate.symmetry]).T
        self.firsts = self.logged[self.memory.episodes[0]]
        self.visited = self.estimate.context.obs if self.estimate.context.size else self.logged
        self.steps = min(STEPS, int(self.memory.episodes[1].max()))

    def best_wiring(self, given: Sequence[Controller]) -> Controller:
        """The first of `given`, unless another, or the last one told of another task, is better."""
        anchors, last = self.space.anchors, given[-1]
        nearest = anchors[(anchors - last.task).norm(dim=1).argsort()[:NEAREST_TASKS]]
        candidates = [*given, *(last._replace(task=task) for task in (0 * last.task, *nearest))]
        candidates.append(Controller.of(last.net, self.domain, self.estimate, undo_faults=False))
        return self.better(given[0], candidates[int(self._returns(candidates).mean(0).argmax())])

    def better(self, old: Controller, new: Controller) -> Controller:
        if new is old:
            return old
        return new if is_clear(self._returns([old, new]).diff(dim=1), self.dynamics.members) else old

    def learner_settings(self) -> LearnerSettings:
        learning = self.config.policy.learner
        if self.dynamics.own_reward:
            return replace(learning, cloning=0.0, learning_rate=NEW_REWARD_RATE * learning.learning_rate)
        return replace(learning, cloning=self.config.adapt.dyna_cloning * min(self.cloning, FIRMEST))

    def pools(self, controller: Controller, size: int) -> Iterator[Batch]:
        """For each round, `size` rows: fresh ones from the controller as it is by then, and some of the first round's,
        whose actions it is held near."""
        reached, rounds = self.visited, list[Batch]()
        fresh_rows = round(size * max(self.config.adapt.rollout_share, 0.05))
        while True:
            onward = reached if len(reached) else self.firsts
            sources = (self.logged, 4), (self.firsts, 1), (self.visited, 1), (onward, 6)
            starts = torch.cat([self._draw(rows, ROLLOUTS * share // 12) for rows, share in sources])
            batch, reached = self._rollouts(controller, starts)
            rounds = [*rounds[:1], *rounds[1:][-1:], batch]
            fresh, held = Batch.join(rounds[-2:]), rounds[0]._replace(imitate=rounds[0].imitate + 1)
            yield Batch.join([self._some(fresh, fresh_rows), self._some(held, size - fresh_rows)])

    def does_poorly(self, controller: Controller) -> bool:
        """Worse than the median logged episode, step for step. For the user's own reward there is no telling."""
        lengths = self.memory.episodes[1].clamp(min=self.steps)
        usual = self.steps * (episode_returns(self.memory) / lengths).median()
        return self.dynamics.own_reward is not None or bool(self._returns([controller]).mean() < usual)

    def outplans(self, challenger: Agent, holder: Agent) -> bool:
        """A planner that looks a few steps ahead is at its best early on, so one that trails then is given up."""
        for steps, errors in ((self.steps // 4, 0.0), (self.steps, 2.0)):
            starts = self._starts(PLANNED_TRIALS)[:, None, None]
            ours, theirs = (self._planned_returns(agent, starts, steps) for agent in (challenger, holder))
            if not is_clear(ours - theirs, self.dynamics.members, errors):
                return False
        return True

    def _planned_returns(self, agent: Agent, starts: Tensor, steps: int) -> Tensor:
        agent.reset()
        return model_returns(
            self.dynamics, lambda obs: agent.decide(obs[:, 0, 0])[:, None, None], starts, steps, self.generator
        )

    def _returns(self, controllers: Sequence[Controller]) -> Tensor:
        """[trials, controllers], from the same starts."""
        policy, starts = WiredPolicy(controllers, self.domain), self._starts(TRIALS)
        starts = starts[:, None, None].expand(-1, 1, len(controllers), -1)

        def act(obs: Tensor) -> Tensor:  # to the policy, each controller is a task
            return policy.action(obs[:, 0].transpose(0, 1)).transpose(0, 1)[:, None]

        return model_returns(self.dynamics, act, starts, self.steps, self.generator)[:, 0].nan_to_num(-1e30)

    def _starts(self, each: int) -> Tensor:
        """In each member, half where episodes begin and half where the context has been."""
        return torch.cat([self._draw(rows, self.dynamics.members * each // 2) for rows in (self.firsts, self.visited)])

    def _rollouts(self, controller: Controller, obs: Tensor) -> tuple[Batch, Tensor]:
        """As the policy sees them, with MOPO's penalty (Yu et al., 2020); and where those that go on have got to."""
        net, settings, steps = controller.net, self.config.adapt, []
        task, bounds = controller.task.expand(len(obs), -1), (self.domain.action_low, self.domain.action_high)
        for _ in range(settings.horizon + N_STEP - 1):
            noise = torch.randn(len(obs), self.domain.action_size, generator=self.generator, device=obs.device)
            action = net.act(seen := obs @ controller.obs_map, task, noise)
            command = (action @ controller.action_map).clamp(*bounds)
            obs, reward, ended, doubt = self.dynamics.step(obs, command, sample=True, generator=self.generator)
            reward = reward - settings.penalty * net.reward_scale * doubt
            steps.append(Batch(seen, task, action, reward, obs @ controller.obs_map, (~ended).float(), 0 * reward))
        going_on = torch.stack([step.bootstrap for step in steps]).all(0)
        return n_step_batch(steps, N_STEP, self.config.policy.learner.discount), obs[going_on]

    def forget_values(self, controller: Controller) -> None:
        """The actor keeps its skills, such as balance, and explores again."""
        net, width = controller.net, self.config.policy.learner.width
        weights = torch.Generator().manual_seed(self.generator.initial_seed())
        untrained = self.domain.new_policy(self.space.size, width, weights)
        net.critics.load_state_dict(untrained.critics.state_dict())
        net.log_temperature.copy_(untrained.log_temperature)
        net.reward_scale.copy_(
            self._rollouts(controller, self._draw(self.logged, ROLLOUTS))[0].reward.std() / N_STEP + 1e-6
        )

    def _draw(self, rows: Tensor, count: int) -> Tensor:
        return rows[torch.randint(len(rows), (count,), generator=self.generator, device=rows.device)]

    def _some(self, batch: Batch, count: int) -> Batch:
        return batch.rows(self._draw(torch.arange(len(batch.obs), device=batch.obs.device), count))


def improved(
    practices: Sequence[Practice], starts: Sequence[Controller], is_new_reward: bool, progress: Progress
) -> list[Controller]:
    """Step 2, for all the tasks at once. For a reward that is new to them, the critics start anew."""
    controllers, leader = [start._replace(net=deepcopy(start.net)) for start in starts], practices[0]
    updates = leader.config.adapt.dyna_updates * (NEW_REWARD_UPDATES if is_new_reward else 1)
    learning, pools = leader.learner_settings(), []
    for practice, controller in zip(practices, controllers, strict=True):
        if is_new_reward:
            practice.forget_values(controller)
        pools.append(practice.pools(controller, min(ROUND, updates) * learning.batch))
    learner = SAC(team := Team([controller.net for controller in controllers]), learning)
    with progress.stage("practice", updates) as advance:
        for first in range(0, updates, ROUND):
            pool = Batch(*(torch.stack(column, dim=1) for column in zip(*map(next, pools), strict=True)))
            learn_from(learner, pool, steps := range(first, min(first + ROUND, updates)), updates, leader.generator)
            team.hand_back()
            advance(len(steps))
    return [new if new.net.actor.flat.isfinite().all() else old for new, old in zip(controllers, starts, strict=True)]
