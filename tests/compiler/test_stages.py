"""What the stages make of small models, read from their dumps."""

import re

import numpy as np
import pytest

import circlet
from circlet.compiler.pipeline import DUMPS
from support.command import run
from support.net import Net, cnn, mlp
from support.quantized import quantize

WIDTH = 256
ROW_BYTES = 4 * WIDTH


def planned(model, **settings):
    """For a board, so that the text is the same on every machine."""
    return circlet.plan(model, **{"loss": "mse", "target": "generic"} | settings)


def lines(plan, stage, section="each micro-batch"):
    """Those that compute something, without types and the product's loops."""
    text = plan.dump(stage).partition(f"{section}:\n")[2]
    text = re.split(r"^\S", text, flags=re.MULTILINE)[0]
    text = re.sub(r": \w+\[[\d,]*\]| pieces=.* takes_bias=\w+", "", text)
    return re.findall(r"^  ((?:update )?%\d+ = \w+\(.*)", text, re.MULTILINE)


def epilogues(plan):
    products = (line for line in lines(plan, "fuse") if "= product(" in line)
    return [re.findall(r"\+([a-z]+)", line) for line in products]


def live_bytes(schedule):
    return [int(re.search(r"(\d+) B live", line)[1]) for line in schedule]


def chain(length):
    """One trained layer, then activations that each have to be saved for the backward pass."""
    net = Net()
    x = net.dense(net.input(1, 2), WIDTH)
    for _ in range(length):
        x = net.op("TANH", x)
    return net.model(x)


def test_a_product_does_its_bias_and_activation_and_their_gradients():
    plan = planned(mlp())
    assert epilogues(plan) == [
        ["bias", "clamp"],
        ["bias"],
        ["accumulate"],
        ["gate", "between"],
        ["accumulate"],
    ]
    for op in ("add", "clamp", "pass_between"):
        assert f"= {op}(" in plan.dump("split")
        assert f"= {op}(" not in plan.dump("fuse")


def test_the_later_of_two_products_adds_them():
    net = Net()
    x = net.input(1, 6)
    model = net.model(net.op("ADD", net.dense(x, 5), net.dense(x, 5), activation="RELU"))
    assert lines(planned(model), "fuse")[:2] == [
        "%5 = product(%0, %3) +bias(%4)",
        "%8 = product(%0, %6) +bias(%7) +add(%5) +clamp[0,inf]",
    ]


def test_a_value_with_two_readers_is_not_fused_away():
    net = Net()
    y = net.dense(net.input(1, 6), 5)
    plan = planned(net.model(net.op("MUL", y, net.op("RELU", y))))
    assert lines(plan, "fuse")[:3] == [
        "%5 = product(%0, %3) +bias(%4)",
        "%6 = clamp(%5) alpha=0 beta=inf",
        "%7 = mul(%5, %6)",
    ]


def test_a_mask_is_saved_for_a_relu_whose_result_nothing_else_wants():
    net = Net()
    x = net.dense(net.input(1, 2), WIDTH, activation="RELU")
    plan = planned(net.model(net.op("MEAN", x, net.ints([1]), keep_dims=True)))
    assert "pass_between(" in plan.dump("autodiff")
    assert "pass_between(" not in plan.dump("save")
    assert f"int32[{WIDTH // 32}] = mask(" in plan.dump("save")
    product, mask, mean = lines(plan, "order")[:3]
    activation = product.split()[0]
    assert f"mask({activation})" in mask
    assert mean.endswith(f"frees {activation}")


def test_a_result_overwrites_its_input_unless_that_is_saved():
    first, second = (line for line in lines(planned(chain(2)), "order") if "= tanh(" in line)
    assert "tanh(%6); overwrites %6;" in first
    assert "overwrites" not in second
    before, after = live_bytes([first, second])
    assert after - before == ROW_BYTES


def test_each_saved_activation_adds_its_size_to_the_peak():
    short, long = (max(live_bytes(lines(planned(chain(n)), "order"))) for n in (4, 9))
    assert long - short == 5 * ROW_BYTES


def test_nothing_is_recomputed_without_a_budget():
    plan = planned(chain(12))
    assert plan.dump("recompute") == plan.dump("order")
    assert "again" not in plan.dump("recompute")


def test_a_budget_repeats_forward_ops_and_no_others():
    budget = planned(chain(12)).arena_bytes - 5 * ROW_BYTES
    plan = planned(chain(12), memory=budget)
    before, after = lines(plan, "order"), lines(plan, "recompute")
    repeated = [line for line in after if "; again" in line]
    assert len(after) - len(before) == len(repeated) > 0
    loss = next(time for time, line in enumerate(after) if "= sum(" in line)
    assert {line.split(";")[0] for line in repeated} < {line.split(";")[0] for line in after[:loss]}
    assert max(live_bytes(after)) <= max(live_bytes(before)) - 4 * ROW_BYTES
    assert f"workspace_bytes={plan.workspace_bytes}\n" in plan.dump("place")


def test_a_fused_update_runs_once_its_gradient_is_known_and_its_weight_is_spent():
    schedule = lines(planned(mlp(), optimizer="sgd", fused_update=True), "order")
    updates = {time: line.split()[1] for time, line in enumerate(schedule) if "update" in line}
    assert len(updates) == 4
    for time, weight in updates.items():
        gradient = re.search(r"sgd\((%\d+)", schedule[time])[1]
        last = next(line for line in reversed(schedule[:time]) if "update" not in line)
        assert last.startswith(f"{gradient} =") or re.search(rf"{weight}\b", last)
        assert not any(re.search(rf"{weight}\b", line) for line in schedule[time + 1 :])


@pytest.mark.parametrize("make", [cnn, lambda: quantize(cnn())], ids=["float", "int8"])
def test_every_dump_is_the_same_each_time(make):
    first, second = (circlet.plan(make(), batch_size=4, threads=2) for _ in range(2))
    for stage in DUMPS:
        text = first.dump(stage)
        assert text == second.dump(stage)
        assert "# 'conv_2d0" in text
        assert not re.search(r"<\w+>", text)


def test_a_trainers_plan_dumps_the_program_that_it_runs():
    trainer = circlet.Trainer(mlp(), loss="mse", batch_size=8, threads=1)
    x, y = np.ones((8, 6), np.float32), np.ones((8, 4), np.float32)
    ran = {row.kernel for row in trainer.profile(x, y)}
    assert set(re.findall(r"^  (\w+)\(", trainer.plan.dump("place"), re.MULTILINE)) == ran


def test_the_command_prints_the_same_text(tmp_path):
    circlet.save(mlp(), tmp_path / "m.tflite")
    flags = ["--loss", "mse", "--target", "generic", "--dump", "order"]
    expected = planned(circlet.load(tmp_path / "m.tflite")).dump("order")
    assert run("plan", tmp_path / "m.tflite", *flags).stdout == expected


def test_an_unknown_stage_lists_the_stages():
    with pytest.raises(
        circlet.SettingsError, match=r"'fusion'.*loaded, primitives, .*vmap, .*place"
    ):
        planned(mlp()).dump("fusion")
