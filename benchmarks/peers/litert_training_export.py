"""LiteRT's offline step: TensorFlow turns one training step into a file of built-in operators."""

import tensorflow as tf

from benchmarks.layers import Network, Operations
from benchmarks.peers import UnsupportedError
from benchmarks.workload import BETA1, BETA2, EPSILON, TRAINING_TFLITE_FILE, Workload


@tf.custom_gradient
def _relu(x: tf.Tensor):
    """TensorFlow's own gradient is an operator that LiteRT lacks."""
    y = tf.nn.relu(x)
    return y, lambda dy: dy * tf.cast(y > 0, dy.dtype)


OPERATIONS: Operations = {
    "dense": lambda x, weight, bias: tf.matmul(x, weight, transpose_b=True) + bias,
    "relu": _relu,
}


def _loss(name: str, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    if name == "mse":
        return tf.reduce_mean(tf.square(outputs - targets))
    return -tf.reduce_sum(targets * tf.nn.log_softmax(outputs)) / outputs.shape[0]


def export(workload: Workload) -> None:
    layers = workload.layers()
    if not {op for layer in layers for op in (layer.op, layer.activation) if op} <= {*OPERATIONS}:
        raise UnsupportedError("only networks of dense layers are exported for it")
    network, state = Network(layers, OPERATIONS), tf.Module()
    weights = {name: tf.Variable(array) for name, array in workload.weights()}
    means, squares = ([tf.Variable(tf.zeros_like(w)) for w in weights.values()] for _ in range(2))
    state.slots = [*weights.values(), *means, *squares]

    @tf.function(autograph=False)
    def train(inputs: tf.Tensor, targets: tf.Tensor, rate: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = _loss(workload.loss, network(weights, inputs), targets)
        gradients = tape.gradient(loss, weights).values()
        for weight, gradient, mean, square in zip(
            weights.values(), gradients, means, squares, strict=True
        ):
            new_mean = BETA1 * mean + (1 - BETA1) * gradient
            new_square = BETA2 * square + (1 - BETA2) * tf.square(gradient)
            weight.assign(weight - rate * new_mean / (tf.sqrt(new_square) + EPSILON))
            mean.assign(new_mean)
            square.assign(new_square)
        return {"loss": loss}

    shapes = [workload.sample_shape, [workload.output_size]]
    specs = [tf.TensorSpec([workload.batch_size, *shape]) for shape in shapes]
    signature = train.get_concrete_function(*specs, tf.TensorSpec([1]))
    saved = str(workload.folder / "saved_model")
    tf.saved_model.save(state, saved, signatures={"train": signature})
    converter = tf.lite.TFLiteConverter.from_saved_model(saved)
    (workload.folder / TRAINING_TFLITE_FILE).write_bytes(converter.convert())
