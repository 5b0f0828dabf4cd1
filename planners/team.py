"""Actor-critics that learn side by side: each from its own rows, but in one batched product a layer."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .actor_critic import ActorCritic
from .networks import StackedMLP, Weights


class Team(ActorCritic):
    """To SAC it is one actor-critic, whose batches are [rows, nets, dim]. The nets must share their scalers."""

    def __init__(self, nets: Sequence[ActorCritic]) -> None:
        torch.nn.Module.__init__(self)
        self.nets, self.obs_scaler, self.action_scaler = list(nets), nets[0].obs_scaler, nets[0].action_scaler
        for name in ("reward_scale", "log_temperature"):
            self.register_buffer(name, torch.stack([net.get_buffer(name) for net in nets]))
        self.actor, self.critics = (_widened(part, len(nets)) for part in (nets[0].actor, nets[0].critics))
        for ours, theirs in self._pairs():
            ours.copy_(theirs)

    def hand_back(self) -> None:
        """Writes what has been learned into the nets."""
        for ours, theirs in self._pairs():
            theirs.copy_(ours)
        for net, log_temperature in zip(self.nets, self.log_temperature, strict=True):
            net.log_temperature.copy_(log_temperature)

    def run_actor(self, state: Tensor) -> Tensor:
        return self.actor(state.transpose(0, 1)).transpose(0, 1)

    def run_critics(self, inputs: Tensor, critics: Weights) -> Tensor:
        return critics(inputs.transpose(0, 1).repeat(2, 1, 1)).view(2, len(self.nets), -1).mT

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        for place, net in enumerate(self.nets):
            for all_nets, one in ((self.actor, net.actor), (self.critics, net.critics)):
                for ours, theirs in zip(all_nets.layers(all_nets.flat), one.layers(one.flat), strict=True):
                    yield from zip((part[place :: len(self.nets)] for part in ours), theirs, strict=True)


def _widened(net: StackedMLP, factor: int) -> StackedMLP:
    count, inputs, _ = net.shapes[0]
    sizes = [inputs, *(outputs for *_, outputs in net.shapes[::2])]
    return StackedMLP(count * factor, sizes, torch.Generator(), net.layer_norm).to(net.flat).requires_grad_(False)
