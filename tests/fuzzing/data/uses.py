"""What a user would do with each kind of data file. Each function gets the file's path."""

import shutil

import circlet
from fuzzing.target import may_refuse
from support import texts
from support.net import mlp


def inputs(path):
    circlet.Session(mlp(), threads=1).run(circlet.load_data(path, mlp()).train.x)


def data(path):
    with may_refuse():
        circlet.load_data(path)
    dataset = circlet.load_data(path, mlp())
    circlet.Trainer(mlp(), batch_size=2, threads=1).fit(*(dataset.train or dataset.test), epochs=1)


def language(path):
    x, y = circlet.load_data(path, texts.language_model(path.parent / "language")).train
    assert ((y == x) | (y == -100)).all()
    assert (y[:, 1:] >= 0).any(1).all()


def labelled_text(path):
    model = texts.classifier(path.parent / "encoder")
    x, _ = circlet.load_data(path, model, class_names=["no", "yes"]).train
    circlet.Session(model, threads=1).run(x)


def tokenizer_config(path):
    model = texts.language_model(path.parent / "configured")
    shutil.copy(path, path.parent / "configured" / "tokenizer_config.json")
    sample = {"prompt": "Is it?", "completion": "It is"}
    circlet.load_data(texts.write_lines(path.parent / "sample.jsonl", sample), model)
