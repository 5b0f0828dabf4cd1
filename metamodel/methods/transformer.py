"""A Decision Transformer that is told the task by z as its first token, or by a prompt of a few steps.

    loss = mean |predicted action - logged action|^2 over a window of steps

A step is one token, made of its return to go, its time, its observation and the action before it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..adapt.context import Observer, no_context
from ..config import Config
from ..data.logs import Logs, Transitions
from ..data.sampler import PolicySampler, Sampler, best_episodes, episode_returns, sums_to_go
from ..errors import MetamodelError
from ..model.domain import Domain
from ..model.world import Encoder
from ..planners.networks import Scaler, fast_dtype
from ..planners.policy import Agent
from ..seeds import global_seed
from .backbone import Backbone, Loss

TARGET_TASKS = 32  # training tasks whose best returns are kept, as returns to ask for


class Transformer(Backbone):
    keeps_history = True
    anchors: Tensor  # [TARGET_TASKS, z]
    targets: Tensor  # [TARGET_TASKS]
    episode_length: Tensor

    def __init__(self, config: Config, domain: Domain, encoder: Encoder | None, generator: torch.Generator) -> None:
        super().__init__(config, domain, encoder, generator)
        self.settings, width = config.transformer, config.transformer.width
        self.step_size, lead = domain.obs_size + domain.action_size + 2, 1 if encoder else self.settings.prompt
        with global_seed(generator):
            self.embed_step = nn.Linear(self.step_size, width)
            self.embed_task = nn.Linear(config.model.z_size if encoder else self.step_size, width)
            self.places = nn.Parameter(0.02 * torch.randn(lead + self.settings.history, width))
            self.blocks = nn.ModuleList(
                nn.TransformerEncoderLayer(width, 1, 4 * width, dropout=0, batch_first=True, norm_first=True)
                for _ in range(self.settings.layers)
            )
            self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, domain.action_size), nn.Tanh())
        self.to_go = Scaler(1)
        self.register_buffer("anchors", torch.zeros(TARGET_TASKS, config.model.z_size))
        self.register_buffer("targets", torch.zeros(TARGET_TASKS))
        self.register_buffer("episode_length", torch.ones(()))

    def forward(self, lead: Tensor, steps: Tensor) -> Tensor:
        """The actions in [-1, 1] for steps [tasks, steps, features] that follow lead [tasks, tokens, features]."""
        tokens = torch.cat([self.embed_task(lead), self.embed_step(steps)], dim=1)
        return self.head(self._attend(tokens)[:, lead.shape[1] :])

    def steps(self, obs: Tensor, last_action: Tensor, to_go: Tensor, time: Tensor) -> Tensor:
        last_action = self.domain.action(last_action) * (time > 0)[..., None]
        clock = (time / self.episode_length).clamp(max=1)[..., None]
        return torch.cat([self.domain.obs.clipped(obs), last_action, self.to_go.clipped(to_go[..., None]), clock], -1)

    def encode(self, context: Transitions) -> Tensor:
        if self.encoder:
            return super().encode(context)
        return self._attend(self.embed_task(self._prompt(context))[None])[0, -1]

    def average_task(self) -> Tensor:
        return self.anchors.mean(0) if self.encoder else self.encode(no_context(self.domain))

    def agent(self, contexts: Sequence[Transitions]) -> Agent:
        if not self.encoder:
            prompts = torch.stack([self._prompt(context) for context in contexts])
            return TransformerAgent(self, prompts, self.targets.mean().expand(len(contexts)))
        z = self.task_vectors(contexts)
        return TransformerAgent(self, z[:, None], self.targets[torch.cdist(z, self.anchors).argmin(1)])

    def loss_on(self, logs: Logs) -> Loss:
        config, data, (starts, lengths) = self.config, logs.data, logs.episodes
        contexts, windows = Sampler(logs, config.model.held_out), PolicySampler(logs, config.policy.best_share)
        to_go = sums_to_go(data.reward, lengths, 1.0)
        self._calibrate(logs, contexts, to_go)
        reduced = config.model.precision == "auto" and fast_dtype(to_go.device.type) == torch.bfloat16

        def window(rows: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
            """Around each row: its steps, their row numbers, and which of them lie within the episode."""
            episode = torch.bucketize(rows, starts, right=True)[:, None] - 1
            first, last = starts[episode], starts[episode] + lengths[episode] - 1
            wanted = (rows[:, None] - size // 2).maximum(first) + torch.arange(size, device=rows.device)
            rows = wanted.minimum(last)
            return self.steps(data.obs[rows], data.action[rows - 1], to_go[rows], rows - first), rows, wanted <= last

        def loss(generator: torch.Generator) -> Tensor:
            count = -(-self.settings.batch // 2)
            tasks = torch.randint(logs.task_count, (count,), generator=generator, device=generator.device)
            steps, rows, real = window(windows.draw(tasks, 1, generator).flatten(), self.settings.history)
            tasks = tasks.repeat_interleave(2)
            if self.encoder:
                lead = self.encode(contexts.episode_rows(tasks, 2 * config.model.context_rows, generator))[:, None]
            else:
                lead = window(contexts.train.draw(tasks, 1, 1, generator)[:, 0], self.settings.prompt)[0]
            with torch.autocast(steps.device.type, torch.bfloat16, enabled=reduced):
                predicted = self(lead, steps)
            errors = (predicted - self.domain.action(data.action[rows])).square().mean(-1)
            return (errors * real).sum() / real.sum()

        return loss

    @torch.no_grad()
    def _calibrate(self, logs: Logs, contexts: Sampler, to_go: Tensor) -> None:
        (starts, lengths), best = logs.episodes, best_episodes(logs, self.config.policy.best_share)
        self.to_go.fit(to_go[:, None])
        self.episode_length.copy_(lengths.max())
        tasks = torch.linspace(0, logs.task_count - 1, TARGET_TASKS, device=starts.device).round().long()
        chosen = (logs.task_of(starts) == tasks[:, None]) & best
        self.targets.copy_((chosen * episode_returns(logs)).sum(1) / chosen.sum(1))
        if self.encoder:
            self.anchors.copy_(self.encode(contexts.rows(tasks, 512, torch.Generator(starts.device).manual_seed(0))))

    def _prompt(self, context: Transitions) -> Tensor:
        """The steps in the middle of the context's first episode."""
        if not context.size:
            return self.places.new_zeros(self.settings.prompt, self.step_size)
        length = int((context.terminated | context.truncated)[:-1].cumsum(0).eq(0).sum()) + 1
        to_go = context.reward[:length].flip(0).cumsum(0).flip(0)
        rows = (torch.arange(self.settings.prompt, device=to_go.device) + length // 2).clamp(max=length - 1)
        return self.steps(context.obs[rows], context.action[rows - 1], to_go[rows], rows)

    def _attend(self, tokens: Tensor) -> Tensor:
        count = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(count, device=tokens.device)
        tokens = tokens + self.places[:count]
        for block in self.blocks:
            tokens = block(tokens, mask, is_causal=True)
        return tokens


class TransformerAgent(Observer):
    """Each step that it is not shown counts as earning an even share of the return that it aims for."""

    def __init__(self, net: Transformer, lead: Tensor, target: Tensor) -> None:
        self.net, self.lead, self.target = net, lead, target
        self.domain, self.device = net.domain, lead.device
        self.domain.limit(self).reset()

    def reset(self) -> None:
        self.window: list[Tensor] = []
        self.time, self.to_go, self.reward = 0, self.target, torch.zeros_like(self.target)
        self.action = self.target.new_zeros(len(self.target), self.domain.action_size)

    def record(self, step: Transitions, running: np.ndarray) -> None:
        self.reward, self.action = step.reward, step.action

    def decide(self, obs: Tensor) -> Tensor:
        if len(obs) != len(self.lead):
            raise MetamodelError(f"this agent keeps the history of {len(self.lead)} episode, not of {len(obs)}")
        self.to_go = self.to_go - self.reward
        step = self.net.steps(obs, self.action, self.to_go, torch.full_like(self.to_go, self.time))
        self.window = [*self.window, step][-self.net.settings.history :]
        self.action = self.domain.action.restore(self.net(self.lead, torch.stack(self.window, dim=1))[:, -1])
        self.time, self.reward = self.time + 1, self.target / self.net.episode_length
        return self.action
