"""Uses every public name of the first release, in the current folder. It must keep running."""

from pathlib import Path

import numpy as np

import circlet
from circlet import fleet

stored = Path(__file__).parent
model = circlet.load(stored / "v1.circle")
assert isinstance(model, circlet.Model)
x, y = circlet.load_data(stored / "v1-expected.npz").train
(scores,) = circlet.Session(model, threads=1).run(x)
assert scores.shape[1:] == model.outputs[0].shape[1:]
assert set(circlet.vjp(model, [x], [scores])) == set(model.parameters)


class Counter(circlet.Callback):
    epochs = 0

    def on_epoch(self, epoch, metrics):
        self.epochs = epoch


training, validation = circlet.split(x, y, 0.25, seed=1)
for optimizer in (circlet.SGD(0.1), circlet.Adam(), circlet.AdamW(), circlet.OnertMicroAdam()):
    trainer, counter = circlet.Trainer(model, optimizer=optimizer, batch_size=4), Counter()
    report = circlet.Report("report.html", trainer, *validation)
    callbacks = [counter, report, circlet.JsonLog("log.jsonl")]
    augment = circlet.Augment(noise=0.01)
    history = trainer.fit(*training, 2, validation, augment=augment, callbacks=callbacks)
    assert counter.epochs == len(history["val_loss"]) == 2
report.write(history)
assert trainer.plan.arena_bytes == circlet.plan(model, batch_size=4).arena_bytes
trainer.learning_rate = 0.01
trainer.step(x, y)
trainer.set_weights(trainer.get_weights())
trainer.set_optimizer_state(trainer.get_optimizer_state())
trainer.reset_optimizer()
trainer.save_checkpoint("slot.bin", format="device")
restored = circlet.restore(model, "slot.bin")
assert np.isclose(circlet.evaluate(restored, x, y)["loss"], trainer.evaluate(x, y)["loss"])

circlet.register_op("Twice", lambda ops, value: ops.add(value, value))
circlet.register_loss("gap", lambda ops, output, target: ops.abs(ops.sub(output, target)))
assert circlet.evaluate(model, x, scores, loss="gap")["loss"] < 1e-6

name = model.inputs[0].name
for changed in (
    circlet.optimize(model),
    circlet.quantize(model, x),
    circlet.replace_head(model, classes=7, keep=True),
    circlet.add_head(model, classes=2),
    circlet.with_class_names(circlet.replace_head(model, 2), ["no", "yes"]),
    circlet.with_input_shapes(model, {name: model.inputs[0].shape}),
    circlet.bind(circlet.strip(model, "weights.safetensors"), "weights.safetensors"),
    circlet.configure(model, batch_size=8),
):
    circlet.save(changed, "changed.circle")
assert circlet.configuration(circlet.load("changed.circle"))["batchSize"] == 8
assert circlet.export_c(model, "project", target="cortex-m4").arena_bytes > 0

for error in (
    circlet.BudgetError,
    circlet.CheckpointError,
    circlet.ComparisonError,
    circlet.DataError,
    circlet.ModelError,
    circlet.NumericalError,
    circlet.OutputError,
    circlet.SettingsError,
    circlet.UnsupportedError,
):
    assert issubclass(error, circlet.CircletError)

assert callable(fleet.client_app)
assert type(fleet.make_server_app(strategy="FedAvg")) is type(fleet.server_app)
