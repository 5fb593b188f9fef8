"""How much work a recipe spends. It counts operations and never time, so that runs repeat."""

import math
from typing import NamedTuple

from circlet.training.step.plan import Plan

EPOCHS, TRIAL_EPOCHS = 16, 1.5
FREE_FLOPS = 4e11
"""A few seconds of one core. A job that is smaller than this gets more epochs."""
MOST_STRETCH = 3
FLOPS_PER_SAMPLE, FLOPS_PER_STEP = 2e5, 5e6
"""What the work around the kernels costs."""
LEAST_EPOCHS, ENOUGH_SAMPLES = 5, 100_000
MOST_TRIAL_STEPS = 200
MOST_HEAD_STEPS_ON_MASKS = 200
BOX_STEPS_PER_EPOCH, LEAST_BOX_BATCH = 50, 4
LEAST_BOX_STEPS, MOST_BOX_EPOCHS = 480, 96
"""A detector needs some hundreds of steps for new objects, however few the pictures are."""
FINISHING_SHARE, WARMUP_SHARE = 0.25, 1 / 12
MANY_SAMPLES = 5000
ENCODER_EPOCHS = 4
"""A pretrained text encoder has learned its samples by then."""
BRIEF_FLOPS, MOST_ENCODER_FLOPS = 2e12, 2e13
"""About half a minute of one core, and about four minutes."""


def in_file_batches(size: int, file_batch_size: int) -> int:
    return math.ceil(size / file_batch_size) * file_batch_size


def batch_size_for(samples: int, file_batch_size: int, has_masks: bool = False) -> int:
    """A mask has thousands of labels, so the same work is better spent on more steps."""
    size = (32 if samples > MANY_SAMPLES else 16) // (4 if has_masks else 1)
    return in_file_batches(size, file_batch_size)


def batch_size_for_boxes(samples: int, file_batch_size: int) -> int:
    """A picture has many candidates, so few pictures are better spent on more steps."""
    size = batch_size_for(samples, 1)
    while size > LEAST_BOX_BATCH and samples < BOX_STEPS_PER_EPOCH * size:
        size //= 2
    return in_file_batches(size, file_batch_size)


class Effort(NamedTuple):
    epochs: int
    trial_steps: int
    head_flops: float
    step_flops: float
    tries_rates: bool = True
    """Otherwise the tuner keeps the rate that it has."""

    @classmethod
    def of(cls, plan: Plan, batch_size: int, samples: int, share: float = 1.0) -> "Effort":
        """The usual step does that `share` of the plan's work."""
        # Without what a budget repeats, since a budget may change only rounding.
        planned = share * (plan.flops - plan.repeated_flops)
        step = planned + FLOPS_PER_STEP + FLOPS_PER_SAMPLE * batch_size
        steps = samples / batch_size
        stretch = FREE_FLOPS / (1.4 * EPOCHS * steps * step)
        stretch = min(max(math.floor(2 * stretch) / 2, 1), MOST_STRETCH)
        epochs = min(round(EPOCHS * stretch), max(ENOUGH_SAMPLES // samples, LEAST_EPOCHS))
        trial_steps = min(max(round(0.8 * TRIAL_EPOCHS * stretch * steps), 8), MOST_TRIAL_STEPS)
        return cls(epochs, trial_steps, max(FREE_FLOPS / 8, steps * step), step)

    def for_new_objects(self, steps: float) -> "Effort":
        """With that many steps in an epoch."""
        least = min(round(LEAST_BOX_STEPS / steps), MOST_BOX_EPOCHS)
        return self._replace(epochs=max(self.epochs, least))

    def for_encoder(self, steps: float, has_relative_rate: bool) -> "Effort":
        """With that many steps in an epoch. Trials would cost more than the run that it needs,
        and a relative rate can do without them."""
        epoch = steps * self.step_flops
        if self.epochs * epoch <= BRIEF_FLOPS:
            return self
        epochs = max(BRIEF_FLOPS / epoch, min(ENCODER_EPOCHS, MOST_ENCODER_FLOPS / epoch), 1)
        trial_steps = min(self.trial_steps, max(int(BRIEF_FLOPS / self.step_flops), 8))
        return self._replace(
            epochs=int(epochs), trial_steps=trial_steps, tries_rates=not has_relative_rate
        )
