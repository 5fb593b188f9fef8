"""Uses the public names that came after the first release. It must keep running."""

from pathlib import Path

import numpy as np

import circlet

stored = Path(__file__).parent
model, data = stored / "v1.circle", stored / "v1-expected.npz"

result = circlet.finetune(model, data, classes=10, epochs=2, lr=0.01, keep_best=False)
assert result.improved
assert result.model.outputs[0].shape[-1] == 10
assert result.after["loss"] < result.before["loss"]
assert len(result.history["loss"]) == 2
assert result.recipe["lr"] == {"value": 0.01, "from": "argument"}
circlet.save(result.model, "tuned.circle")

original = circlet.load(model)
result = circlet.finetune(original, circlet.load_data(data), lr=0, keep_best=True)
assert not result.improved
assert result.model is original
assert result.remarks
assert not result.has_learned_held_out

circlet.Trainer(original, optimizer=circlet.RelativeAdam(0.01))

np.save("levels.npy", np.full((2, 8, 8, 3), 255, np.uint8))
assert (circlet.load_data("levels.npy", pixels="0..1").train.x == 1).all()

x, y = circlet.load_data(data).train
assert circlet.evaluate(original, x, y, ignore_label=255) == circlet.evaluate(original, x, y)
circlet.Trainer(original, ignore_label=255)

try:
    circlet.anomaly_scores(original, x)
except circlet.ModelError:
    assert original.card.threshold is None
else:
    raise AssertionError("a classifier has no anomaly scores")

session = circlet.Session(original, stateful=True)
session.run(x[:2])
session.reset()
