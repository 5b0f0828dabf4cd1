"""The locomotion families: five from the UNICORN paper, and two from CaDM's benchmark (Lee et al., 2020)."""

from collections.abc import Mapping
from functools import partial
from math import cos, inf, sin, tau

import gymnasium as gym
import numpy as np

from .family import Family, Parameter, Split, Symmetry, Task, points, rendering
from .locomotion import Locomotion, Robot

HOPPER = Robot("hopper.xml", 0.004, 4, position_noise=0.005, velocity_noise=0.005)
WALKER = Robot("walker2d_v5.xml", 0.004, 4, position_noise=0.005, velocity_noise=0.005, min_height=0.5)
CHEETAH = Robot("half_cheetah.xml", 0.01, 5, position_noise=0.1, velocity_noise=0.1, normal_velocity_noise=True)
ANT = Robot("ant.xml", 0.01, 5, position_noise=0.1, velocity_noise=0.1, normal_velocity_noise=True, root_size=2)
CADM_CHEETAH = Robot(
    "half_cheetah.xml",
    0.01,
    5,
    0.001,
    0.001,
    normal_position_noise=True,
    normal_velocity_noise=True,
    observes_speed=True,
)

MODEL_ARRAYS = {"mass": "body_mass", "inertia": "body_inertia", "friction": "geom_friction", "damping": "dof_damping"}


class RobotFamily(Family):
    robot: Robot
    alive_between: Mapping[int, tuple[float, float]] = {}

    def reward(self, task: Task, velocity: np.ndarray, action: np.ndarray) -> float:
        raise NotImplementedError

    def make(self, task: Task) -> gym.Env:
        physics = {MODEL_ARRAYS[name]: factors for name, factors in task.items() if name in MODEL_ARRAYS}
        return Locomotion(self.robot, partial(self.reward, task), physics)

    def make_rendering(self, task: Task) -> gym.Env:
        return rendering(self.make(task))


def _exponent_splits(**bases: float) -> dict[str, Split]:
    """Factors base^u: training has |u| up to 3, OOD from 3 to 4."""
    train = {name: [(base**-3, base**3)] for name, base in bases.items()}
    ood = {name: [(base**-4, base**-3), (base**3, base**4)] for name, base in bases.items()}
    return {"ood": Split(train, ood), "paper": Split(train)}


def _factors(**sizes: int) -> dict[str, Parameter]:
    return {name: Parameter(size, scale=True) for name, size in sizes.items()}


def _planar_names(*joints: str) -> tuple[str, ...]:
    return "height", "pitch", *joints, "forward_speed", "upward_speed", *(f"{name}_rate" for name in ("pitch", *joints))


def _joints(limbs: tuple[str, ...], parts: tuple[str, ...]) -> list[str]:
    return [f"{limb}_{part}" for limb in limbs for part in parts]


class HopperParam(RobotFamily):
    summary = "Hopper runs forward; its masses, inertias, frictions and dampings vary"
    robot = HOPPER
    parameters = _factors(mass=5, inertia=15, friction=15, damping=6)
    splits = _exponent_splits(mass=1.5, inertia=1.5, friction=1.5, damping=1.3)
    obs_names = _planar_names("thigh", "leg", "foot")
    released_columns = (1, 0)

    def reward(self, task: Task, velocity: np.ndarray, action: np.ndarray) -> float:
        return velocity[0] - 0.001 * action.dot(action)

    def has_fallen(self, obs: np.ndarray) -> np.ndarray:
        """It stands 1.25 m high, and a good gait leans far forward."""
        return obs[..., 0] < 0.5


class WalkerParam(RobotFamily):
    summary = "Walker runs forward without falling; its masses and frictions vary"
    robot = WALKER
    parameters = _factors(mass=8, friction=24)
    splits = _exponent_splits(mass=1.5, friction=1.5)
    alive_between = {0: (WALKER.min_height, inf)}
    obs_names = _planar_names(*_joints(("right", "left"), ("thigh", "leg", "foot")))
    released_columns = (1, 0)

    def reward(self, task: Task, velocity: np.ndarray, action: np.ndarray) -> float:
        return velocity[0] + 1 - 0.001 * action.dot(action)

    def has_fallen(self, obs: np.ndarray) -> np.ndarray:
        return (obs[..., 0] < 0.8) | (np.abs(obs[..., 1]) > 1.0)


class Cheetah(RobotFamily):
    robot = CHEETAH
    obs_names = _planar_names(*_joints(("back", "front"), ("thigh", "shin", "foot")))
    released_columns = (0, 3)

    def posture_cost(self, obs: np.ndarray) -> np.ndarray:
        """Left alone, SAC often settles on sliding along on its back or its nose."""
        return 2 * np.maximum(np.abs(obs[..., self.obs_names.index("pitch")]) - 0.6, 0)

    def has_fallen(self, obs: np.ndarray) -> np.ndarray:
        return np.abs(obs[..., self.obs_names.index("pitch")]) > 1.8


class CheetahDir(Cheetah):
    summary = "Cheetah runs forward or backward; both are trained on, so no OOD task exists"
    parameters = {"direction": Parameter(limits=(-1, 1), nominal=1)}
    splits = dict.fromkeys(("ood", "paper"), Split({"direction": [(-1, -1), (1, 1)]}))

    def reward(self, task: Task, velocity: np.ndarray, action: np.ndarray) -> float:
        direction = task["direction"].item()
        return direction * velocity[0] - 0.05 * action.dot(action)


class CheetahVel(Cheetah):
    summary = "Cheetah holds a goal speed"
    parameters = {"speed": Parameter()}
    splits = {"ood": Split({"speed": [(0, 2)]}, {"speed": [(2.5, 3)]}), "paper": Split({"speed": [(0, 3)]})}

    def reward(self, task: Task, velocity: np.ndarray, action: np.ndarray) -> float:
        speed = task["speed"].item()
        return -abs(velocity[0] - speed) - 0.05 * action.dot(action)


class CadmCheetah(Cheetah):
    robot = CADM_CHEETAH
    episode_steps = 1000
    obs_names = ("speed_over_step", *Cheetah.obs_names)
    released_columns = (0, 0)

    def reward(self, task: Task, velocity: np.ndarray, action: np.ndarray) -> float:
        return velocity[0] - 0.1 * action.dot(action)


def _both(*values: float) -> dict[str, list[tuple[float, float]]]:
    return dict.fromkeys(("mass", "damping"), points(*values))


class CheetahMass(CadmCheetah):
    summary = "Cheetah runs forward; one factor scales all its masses, and one its dampings"
    parameters = _factors(mass=1, damping=1)
    _train = _both(0.75, 0.85, 1, 1.15, 1.25)
    splits = {
        "ood": Split(
            _train, [_both(0.4, 0.5), _both(1.5, 1.6)], further={"extreme": [_both(0.2, 0.3), _both(1.7, 1.8)]}
        ),
        "paper": Split(_train),
    }


class CheetahCrippled(CadmCheetah):
    summary = "Cheetah runs forward with a dead motor, or two; -1 is none"
    parameters = dict.fromkeys(("joint", "second_joint"), Parameter(limits=(-1, 5), nominal=-1))
    _train = {"joint": points(0, 1, 2, 3), "second_joint": points(-1)}
    splits = {
        "ood": Split(
            _train, {"joint": points(4, 5)}, further={"extreme": [{"joint": points(4), "second_joint": points(5)}]}
        ),
        "paper": Split(_train),
    }

    def make(self, task: Task) -> gym.Env:
        dead = self.features(np.concatenate([task[name] for name in self.parameters]))
        return Locomotion(self.robot, partial(self.reward, task), {}, motors=1 - dead)

    def features(self, tasks: np.ndarray) -> np.ndarray:
        """Whether each motor is dead."""
        return (tasks.round()[..., None] == np.arange(6)).any(-2).astype(float)


class AntDir(RobotFamily):
    summary = "Ant runs along an angle"
    robot = ANT
    parameters = {"angle": Parameter(angle=True)}
    splits = {
        "ood": Split({"angle": [(1.561, 4.846)]}, {"angle": [(0, 1.561), (4.846, tau)]}),
        "paper": Split({"angle": [(0, tau)]}),
    }
    _legs = _joints(("leg1", "leg2", "leg3", "leg4"), ("hip", "ankle"))
    obs_names = (
        *("height", *_joints(("quaternion",), tuple("wxyz")), *_legs),
        *(*_joints(("speed", "spin"), tuple("xyz")), *_joints(tuple(_legs), ("rate",))),
    )

    def has_fallen(self, obs: np.ndarray) -> np.ndarray:
        """Its back is no longer up."""
        return np.square(obs[..., 2:4]).sum(-1) > 0.5

    def reward(self, task: Task, velocity: np.ndarray, action: np.ndarray) -> float:
        angle = task["angle"].item()
        return velocity[0] * cos(angle) + velocity[1] * sin(angle)

    def symmetries(self) -> list[Symmetry]:
        """The body is a square: three quarter turns and four mirrors map it onto itself."""
        turns = [np.linalg.matrix_power([[0, -1], [1, 0]], quarter) for quarter in range(4)]
        return [_ant_symmetry(plane) for plane in turns[1:] + [turn @ np.diag([1, -1]) for turn in turns]]


def _ant_symmetry(plane: np.ndarray) -> Symmetry:
    corners = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]])
    ankle_axes = np.array([[-1, 1], [1, 1], [-1, 1], [1, 1]])
    handedness = round(np.linalg.det(plane))
    joints = np.zeros((8, 8))  # (hip, ankle) of each leg
    for leg, corner in enumerate(corners):
        image = int(np.argmax(corners @ plane @ corner))
        joints[2 * image, 2 * leg] = handedness
        joints[2 * image + 1, 2 * leg + 1] = handedness * ankle_axes[image] @ plane @ ankle_axes[leg] / 2
    vector = np.eye(3)
    vector[:2, :2] = plane
    axial = handedness * vector  # rotations and spins flip once more in a mirror
    obs = np.eye(27)  # height, quaternion, joints, velocity, spin, joint speeds
    for start, block in ((2, axial), (5, joints), (13, vector), (16, axial), (19, joints)):
        obs[start : start + len(block), start : start + len(block)] = block
    return Symmetry(obs, np.roll(joints, 2, axis=(0, 1)))  # the motors start with the fourth leg
