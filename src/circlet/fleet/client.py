"""A device. Flower starts it afresh for each message, so all that lasts is in `context.state`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from circlet.data import Dataset
from circlet.data.anomalies import only_normal
from circlet.data.loader import Reading, read_data
from circlet.fleet import protocol
from circlet.fleet.config import TABLE_KEYS, as_key, path_setting, without_blanks
from circlet.fleet.protocol import Failed, Failure, Payload, failing_as, from_record, log, to_record
from circlet.fleet.recipe import count_of, train_round
from circlet.fleet.scoring import classes_in, parts_of, score
from circlet.ir import Model
from circlet.support.errors import CircletError, DataError, named_errors, spelling_settings
from circlet.training.recipe.unlabelled import without_unlabelled
from circlet.training.settings import Settings, arguments_of
from circlet.training.trainer import Trainer

OPTIMIZER = "circlet.optimizer/"
STEP = OPTIMIZER + "step"

client_app = ClientApp()


class Job(NamedTuple):
    content: RecordDict
    payload: Payload
    start: Model
    trainer: Trainer
    data: Dataset
    epochs: int
    state: RecordDict


Work = Callable[[Job], RecordDict]


def _load_data(
    node_config: Mapping[str, Any], model: Model, reading: Mapping[str, Any], settings: Settings
) -> Dataset:
    with failing_as(Failure.NO_DATA):
        path = path_setting(node_config, "data", "node")
    own = {key: str(node_config[key]) for key in TABLE_KEYS if key in node_config}
    options: dict[str, Any] = {**own, **reading}
    with failing_as(Failure.READING):
        data = read_data(path, model, Reading(**options), "sorted", settings.ignore_label)
    # Each device sees only its own labels, so they would not agree on an order.
    if data.is_order_assumed or (model.class_names and data.class_names != model.class_names):
        raise Failed(Failure.CLASSES) from DataError(f"{path} has the labels {data.class_names}")
    with failing_as(Failure.OTHER, bad_data=Failure.MISFIT):
        return without_unlabelled(only_normal(data) if data.marks else data, model, settings)


def _forget_optimizer(state: RecordDict) -> None:
    for key in [key for key in state if key.startswith(OPTIMIZER)]:
        del state[key]


def _payload_for(message: Message, state: RecordDict) -> Payload | None:
    """The one that the message refers to, if it came with it or the device has it."""
    digest = message.content.config_records[protocol.ORDER][protocol.DIGEST]
    kept = Payload.found_in(state)
    if kept and kept.digest == digest:
        return kept
    sent = Payload.found_in(message.content)
    if not sent or sent.digest != digest:
        return None
    _forget_optimizer(state)
    sent.put_in(state)
    return sent


def _trainer_for(
    content: RecordDict, model: Model, settings: Settings, node_config: Mapping[str, Any]
) -> Trainer:
    """With the server's weights."""
    given = arguments_of(settings)
    # Only the shuffling is left to this seed, since LoRA's first values come from the server.
    number = _ordered(content, protocol.ROUND)
    given["seed"] = int(np.random.SeedSequence([settings.seed, number]).generate_state(1)[0])
    given["memory"] = node_config.get("memory")
    trainer = Trainer(model, threads=node_config.get("threads"), **given)
    _take_weights(trainer, content)
    return trainer


def _ordered(content: RecordDict, key: str) -> int:
    number = content.config_records[protocol.ORDER][key]
    assert isinstance(number, int)
    return number


def _take_weights(trainer: Trainer, content: RecordDict, prefix: str = "") -> None:
    trainer.set_weights(from_record(content.array_records[prefix + protocol.WEIGHTS]))
    if prefix + protocol.RANGES in content:
        trainer.set_optimizer_state(from_record(content.array_records[prefix + protocol.RANGES]))


def _restore_optimizer(trainer: Trainer, state: RecordDict) -> None:
    if STEP not in state:
        return
    moments = {
        key.removeprefix(OPTIMIZER): from_record(record)
        for key, record in state.array_records.items()
        if key.startswith(OPTIMIZER)
    }
    trainer.set_optimizer_state({"step": state.metric_records[STEP]["step"], **moments})


def _train(job: Job) -> RecordDict:
    """It also scores the weights that it was sent, which saves an exchange in each round."""
    trainer, state, reply = job.trainer, job.state, RecordDict()
    number, rounds = (_ordered(job.content, key) for key in (protocol.ROUND, protocol.ROUNDS))
    _restore_optimizer(trainer, state)
    training, held_out = parts_of(job.data, job.payload.held_out)
    with named_errors(job.data.path):
        if held_out and number > 1:
            trainer.prepare(*training)
            for name, model in ((protocol.LAST, trainer.model), (protocol.START, job.start)):
                reply[protocol.SCORES + name] = score(trainer, model, held_out, False)
        if recipe := job.payload.recipe:
            loss = train_round(trainer, training, recipe, number, rounds)
        else:
            loss = trainer.fit(*training, job.epochs)["loss"][-1]

    reply[protocol.METRICS] = MetricRecord({protocol.EXAMPLES: count_of(training), "loss": loss})
    reply[protocol.WEIGHTS] = to_record(trainer.get_weights())
    optimizer = trainer.get_optimizer_state()
    if "ranges" in optimizer:
        reply[protocol.RANGES] = to_record({protocol.RANGES: optimizer.pop("ranges")})
    state[STEP] = MetricRecord({"step": optimizer.pop("step")})
    for moment, arrays in optimizer.items():
        state[OPTIMIZER + moment] = to_record(arrays)
    return reply


def _evaluate(job: Job) -> RecordDict:
    split = job.data.for_evaluation()
    with named_errors(job.data.path):
        scores = job.trainer.evaluate(split.x, split.y)
    metrics = MetricRecord({protocol.EXAMPLES: count_of(split), **scores})
    return RecordDict({protocol.METRICS: metrics})


def _contenders(job: Job) -> Iterator[tuple[str, Model]]:
    yield protocol.LAST, job.trainer.model
    yield protocol.START, job.start
    if protocol.OF_BEST + protocol.WEIGHTS in job.content:
        _take_weights(job.trainer, job.content, protocol.OF_BEST)
        yield protocol.BEST, job.trainer.model
    if job.payload.has_original:
        yield protocol.ORIGINAL, job.payload.load(protocol.ORIGINAL)


def _judge(job: Job) -> RecordDict:
    training, held_out = parts_of(job.data, job.payload.held_out)
    with named_errors(job.data.path):
        job.trainer.prepare(*training)
        reply = RecordDict({protocol.METRICS: classes_in(job.trainer, job.start, training)})
        if held_out:
            for name, model in _contenders(job):
                reply[protocol.SCORES + name] = score(job.trainer, model, held_out, True)
    return reply


def _carry_out(message: Message, context: Context, work: Work) -> RecordDict:
    order = message.content.config_records.get(protocol.ORDER)
    if order is None:
        raise Failed(Failure.STRANGER)
    # Flower may hand the state of an earlier run on to a new one.
    if work is _train and order[protocol.ROUND] == 1:
        _forget_optimizer(context.state)
    with failing_as(Failure.MODEL):
        payload = _payload_for(message, context.state)
        if payload is None:
            raise Failed(Failure.NO_PAYLOAD)
        model, settings = payload.unpack()
    node_config = without_blanks(context.node_config)
    data = _load_data(node_config, model, payload.reading, settings)
    with failing_as(Failure.SETUP):
        trainer = _trainer_for(message.content, model, settings, node_config)
    with failing_as(Failure.OTHER, bad_data=Failure.MISFIT):
        return work(
            Job(message.content, payload, model, trainer, data, settings.epochs, context.state)
        )


def _answer(message: Message, context: Context, work: Work) -> Message:
    """No exception may leave it, since Flower would send the server its text."""
    try:
        with failing_as(Failure.OTHER), spelling_settings(as_key):
            return Message(_carry_out(message, context, work), reply_to=message)
    except Failed as failed:
        failure, cause = failed.failure, failed.__cause__
    if failure is Failure.NO_PAYLOAD:
        return Message(Error(protocol.NEEDS_PAYLOAD, failure.value), reply_to=message)
    fault = None if isinstance(cause, CircletError) else cause
    log.error("%s: %s", failure.value, cause, exc_info=fault)
    reason = f"{failure.value} (the device's log has the details)"
    return Message(Error(protocol.FAILED, reason), reply_to=message)


@client_app.train()
def train(message: Message, context: Context) -> Message:
    return _answer(message, context, _train)


@client_app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    return _answer(message, context, _evaluate)


@client_app.evaluate(protocol.JUDGE)
def judge(message: Message, context: Context) -> Message:
    return _answer(message, context, _judge)
