"""Task families. Importing this registers each as `metamodel/<name>-v0` with Gymnasium."""

from .family import Family, Parameter, Split, Symmetry
from .faults import Delay, HiddenColumns, MotorFault, SensorNoise
from .faulty_family import with_delay, with_hidden_columns, with_motor_fault, with_sensor_noise
from .registry import register_families

__all__ = [
    "Delay",
    "Family",
    "HiddenColumns",
    "MotorFault",
    "Parameter",
    "SensorNoise",
    "Split",
    "Symmetry",
    "with_delay",
    "with_hidden_columns",
    "with_motor_fault",
    "with_sensor_noise",
]

register_families()
