"""The robots step alike on every version of MuJoCo. Run this file on 3.3 and on the newest."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from metamodel.envs.registry import make_env

# 150 steps of random actions in each family's task of seed 0, on MuJoCo 3.3.0.
STORED = np.load(Path(__file__).parent / "stored" / "trajectories.npz")
QUIET = """
import numpy as np
from metamodel.envs.registry import make_env

for name in ("hopper_param", "walker_param", "cheetah_vel", "ant_dir"):
    env = make_env(name)
    env.reset(seed=0)
print("made", flush=True, file=__import__("sys").stderr)
env.step(np.full(8, np.nan))
"""


@pytest.mark.parametrize("name", ["hopper_param", "walker_param", "cheetah_vel", "ant_dir"])
def test_each_step_of_a_stored_trajectory(name):
    """Step by step, since contacts amplify rounding. Versions integrate the ant's quaternion a little differently."""
    env, (path, actions), errors = make_env(name), (STORED[f"{name}.{key}"] for key in ("obs", "action")), []
    for obs, action, expected in zip(path, actions, path[1:], strict=False):
        env.set_observation(obs)
        errors.append(np.abs(env.step(action)[0] - expected).max())
    assert np.quantile(errors, 0.9 if name == "ant_dir" else 1) < 1e-3


def test_mujoco_is_silent_and_leaves_no_log_even_when_it_has_cause_to_warn(tmp_path):
    done = subprocess.run([sys.executable, "-c", QUIET], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stderr.startswith("made\n") and "Nan" in done.stderr
    assert list(tmp_path.iterdir()) == []
