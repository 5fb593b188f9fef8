"""Keeping the classes that the training data lacks, with inputs made from the model itself."""

from circlet.training.rehearsal.forgetting import LIMIT
from circlet.training.rehearsal.material import Rehearsal, rehearse
from circlet.training.rehearsal.retreat import retreat
from circlet.training.rehearsal.stand_ins import CannotRehearse

__all__ = ["LIMIT", "CannotRehearse", "Rehearsal", "rehearse", "retreat"]
