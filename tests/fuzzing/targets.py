"""All targets, by name."""

from fuzzing.data.targets import DATA_TARGETS
from fuzzing.models.targets import MODEL_TARGETS

TARGETS = MODEL_TARGETS | DATA_TARGETS
