"""A tiny ONNX text encoder of open length, and padded samples whose first token is their class."""

from dataclasses import replace

import numpy as np

from circlet.data.provenance import Provenance
from circlet.data.samples import Arrays
from support import onnx_models

VOCABULARY, WIDTH = 40, 12


def write_encoder(folder, has_mask=True, vocabulary=VOCABULARY):
    """One layer of attention. It gives `hidden`, [batch, length, WIDTH]."""
    masking = """
        kept = Cast <to = 1> (attention_mask)
        hidden_keys = Sub(kept, one)
        penalty = Mul(hidden_keys, large)
        by_key = Unsqueeze(penalty, second)
        masked = Add(scores, by_key)"""
    mask_weights = {"one": np.float32(1), "large": np.float32(1e4), "second": np.array([1])}
    proto = onnx_models.build(
        f"""(int64[batch, length] input_ids {", int64[batch, length] attention_mask" * has_mask})
            => (float[batch, length, {WIDTH}] hidden) {{
        x = Gather(table, input_ids)
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        keys = Transpose <perm = [0, 2, 1]> (k)
        scores = MatMul(q, keys)
        {masking if has_mask else "masked = Identity(scores)"}
        shares = Softmax <axis = -1> (masked)
        mixed = MatMul(shares, v)
        summed = Add(x, mixed)
        wide = MatMul(summed, wo)
        hidden = Tanh(wide)
        }}""",
        table=(vocabulary, WIDTH),
        **dict.fromkeys(["wq", "wk", "wv", "wo"], (WIDTH, WIDTH)),
        **(mask_weights if has_mask else {}),
    )
    return onnx_models.write(folder, proto)


def padded_samples(lengths, classes=3, has_mask=True, seed=0):
    rng, lengths = np.random.default_rng(seed), np.asarray(lengths)
    labels = rng.integers(classes, size=len(lengths))
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(classes + 1, VOCABULARY, mask.shape) * mask
    ids[:, 0] = labels + 1
    provenance = Provenance(np.arange(len(lengths)), lengths=lengths)
    return Arrays([ids, mask] if has_mask else [ids], [labels], provenance=provenance)


def without_lengths(samples):
    return replace(samples, provenance=None)
