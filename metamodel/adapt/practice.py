"""Find out, in the corrected model, how to act in a task that the policy was not trained for.

1. Try the policy as it is, told of other tasks (strategy optimisation; Yu et al., 2019).
2. Improve the best of those by SAC on rollouts, as in MBPO (Janner et al., 2019), held near where it began.
3. If it still does poorly, try planning without it.

Each is kept only if it clearly earns more than what came before, on rollouts that did not choose it.
"""

from collections.abc import Callable, Sequence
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

    def updates(self, is_new_reward: bool) -> int:
        return self.config.adapt.dyna_updates * (NEW_REWARD_UPDATES if is_new_reward else 1)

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

    def improved(self, start: Controller, is_new_reward: bool, advance: Callable[[int], None]) -> Controller:
        settings, updates = self.config.adapt, self.updates(is_new_reward)
        controller, learning = start._replace(net=deepcopy(start.net)), self.config.policy.learner
        learning = replace(learning, cloning=settings.dyna_cloning * min(self.cloning, FIRMEST))
        if self.dynamics.own_reward:
            learning = replace(learning, cloning=0.0, learning_rate=NEW_REWARD_RATE * learning.learning_rate)
        if is_new_reward:
            self._forget_values(controller)
        learner, reached, rounds = SAC(controller.net, learning), self.visited, list[Batch]()
        for first in range(0, updates, ROUND):
            sources = (
                (self.logged, 4),
                (self.firsts, 1),
                (self.visited, 1),
                (reached if len(reached) else self.firsts, 6),
            )
            starts = torch.cat([self._draw(rows, ROLLOUTS * share // 12) for rows, share in sources])
            batch, reached = self._rollouts(controller, starts)
            rounds = [*rounds[:1], *rounds[1:][-1:], batch]
            # The first round's rows are the starting policy's: they are what it is held near.
            fresh, held = Batch.join(rounds[-2:]), rounds[0]._replace(imitate=rounds[0].imitate + 1)
            count = round(len(fresh.obs) * (1 - settings.rollout_share) / max(settings.rollout_share, 0.05))
            pool = Batch.join([fresh, held.rows(self._draw(torch.arange(len(held.obs), device=starts.device), count))])
            learn_from(learner, pool, steps := range(first, min(first + ROUND, updates)), updates, self.generator)
            advance(len(steps))
        return controller if controller.net.actor.flat.isfinite().all() else start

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

    def _forget_values(self, controller: Controller) -> None:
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
