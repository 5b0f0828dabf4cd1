"""mbrl-lib's CEM agent plans in the model: python examples/with_mbrl.py RUN"""

import sys

from episodes import compare, play, real_task

import metamodel
from metamodel.adapters.mbrl import ModelEnv

# isort: split
from mbrl.planning import create_trajectory_optim_agent_for_model
from omegaconf import OmegaConf

model = metamodel.load(sys.argv[1])
env = real_task(model.config.env)
imagined = ModelEnv(model.condition(**play(env)))

cem = {"_target_": "mbrl.planning.CEMOptimizer", "device": "cpu", "return_mean_elites": True}
config = {
    "_target_": "mbrl.planning.TrajectoryOptimizerAgent",
    "_recursive_": False,  # or Hydra builds the optimiser before the agent has given it its bounds
    "action_lb": "???",  # filled in from the model
    "action_ub": "???",
    "planning_horizon": 15,
    "optimizer_cfg": cem | {"num_iterations": 4, "population_size": 200, "elite_ratio": 0.1, "alpha": 0.1},
}
agent = create_trajectory_optim_agent_for_model(imagined, OmegaConf.create(config), num_particles=1)
compare(env, agent.act)
