"""PPO (Schulman et al., 2017), which finishes an expert whose falls SAC's critics fail to foresee.

loss = -min(ratio * A, clip(ratio, 1 - CLIP, 1 + CLIP) * A), with A from GAE on whole episodes
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.distributions import Normal

from metamodel.collect.simulators import Simulators
from metamodel.planners.actor_critic import VALUE_SCALE, ActorCritic
from metamodel.planners.networks import StackedMLP
from metamodel.planners.sac import Adam

DISCOUNT, GAE_LAMBDA, CLIP = 0.995, 0.95, 0.2
EPOCHS, MINIBATCH, ACTOR_RATE, VALUE_RATE = 5, 1000, 2e-4, 1e-3
WARM_UP = 6  # rounds in which only the value function learns


@torch.no_grad()
def polish(
    net: ActorCritic, draw: Callable[[], tuple[Simulators, Tensor]], rounds: int, generator: torch.Generator
) -> Iterator[float]:
    """Yields each round's mean return. `draw` gives simulators at the start of fresh tasks, and their features."""
    value = StackedMLP(1, [net.actor.shapes[0][1] + 1, 128, 128, 1], generator, layer_norm=True).requires_grad_(False)
    actor_adam, value_adam, steps = Adam(net.actor), Adam(value), [0, 0]

    def policy(state: Tensor) -> Normal:
        mean, log_std = net.gaussian(state)
        return Normal(mean, log_std.exp(), validate_args=False)

    for done in range(rounds):
        simulators, features = draw()
        length, alive, rows = simulators.family.episode_steps, torch.ones(len(features)), []
        for time in range(length):
            now = policy(state := net.state(torch.from_numpy(simulators.obs), features))
            raw = now.mean + now.scale * torch.randn(now.mean.shape, generator=generator)
            step = simulators.step(net.action_scaler.restore(raw.tanh()), alive.numpy())
            # The value function alone is told how much of the episode is left.
            timed = torch.cat([state, torch.full_like(state[:, :1], 4 * time / length - 2)], dim=-1)
            rows.append((timed, raw, now.log_prob(raw).sum(-1), step.reward / net.reward_scale, alive))
            alive = alive * ~step.terminated
        timed, raw, log_prob, reward, alive = map(torch.stack, zip(*rows, strict=True))

        values = VALUE_SCALE * value(timed[None])[0, ..., 0] * alive
        advantage = reward - values
        for time in reversed(range(length - 1)):
            advantage[time] += DISCOUNT * (values[time + 1] + GAE_LAMBDA * advantage[time + 1])
        columns = [x[alive > 0] for x in (timed, raw, log_prob, advantage, advantage + values)]
        columns[3] = (columns[3] - columns[3].mean()) / columns[3].std()

        factor = min(1, 0.05 + 2 * (1 - done / rounds))
        for _ in range(EPOCHS):
            for chosen in torch.randperm(len(columns[0]), generator=generator).chunk(-(-len(columns[0]) // MINIBATCH)):
                timed, raw, log_prob, advantage, target = (x[chosen] for x in columns)
                with torch.enable_grad(), value_adam, actor_adam:
                    steps[0] += 1
                    error = VALUE_SCALE * value(timed[None])[0, :, 0] - target
                    value_adam.minimise(error.square().mean(), factor * VALUE_RATE, steps[0])
                    if done >= WARM_UP:
                        steps[1] += 1
                        ratio = (policy(timed[:, :-1]).log_prob(raw).sum(-1) - log_prob).clamp(max=2).exp()
                        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
                        actor_adam.minimise(-gain.mean(), factor * ACTOR_RATE, steps[1])
        yield (reward.sum(0).mean() * net.reward_scale).item()
