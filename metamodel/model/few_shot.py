"""An agent that is given no context: it gathers its own, and revises its belief as it acts."""

from typing import TYPE_CHECKING

from ..config import Planner
from ..data.logs import Transitions
from ..seeds import seed_for
from .conditioned import TaskDynamics
from .gathering import Gatherer, no_context

if TYPE_CHECKING:
    from .meta_model import MetaModel


class FewShotAgent(Gatherer):
    """At each `reset`, the policy learns from the real episodes so far."""

    def __init__(self, model: "MetaModel", planner: Planner, tasks: int, seed: int) -> None:
        super().__init__(model.config, model.world.domain, tasks, seed)
        self.model, self.planner = model, planner
        self.beliefs = [model.believe(no_context(self.domain))] * tasks
        self.nets = [model.policy] * tasks
        self._replan()

    @property
    def dynamics(self) -> TaskDynamics:
        """The model under the current belief."""
        return self.model.dynamics(self.beliefs)

    def revise(self, contexts: list[Transitions], episode_is_over: bool) -> None:
        for task, (context, before) in enumerate(zip(contexts, self.beliefs, strict=True)):
            belief = self.beliefs[task] = self.model.believe(context, before.frame)
            if belief.frame != before.frame:  # what it practised was another mirror image
                self.nets[task] = self.model.policy
            if episode_is_over and self.planner != "mpc":
                self.nets[task] = self.model.policy_for(belief, seed_for(self.seed, self.seen, task), self.nets[task])
        self._replan()

    def _replan(self) -> None:
        self.inner = self.model.planner(self.planner, self.dynamics, self.nets, seed_for(self.seed, self.seen))
