"""Task families. Importing this registers each as `metamodel/<name>-v0` with Gymnasium."""

from .family import Family, Parameter, Split, Symmetry
from .faults import MotorFault, with_motor_fault
from .registry import register_families

__all__ = ["Family", "MotorFault", "Parameter", "Split", "Symmetry", "with_motor_fault"]

register_families()
