"""The tests that cover each instruction set, again on NEON: cross-compiled, under qemu-user."""

import functools
import os

import pytest
import test_any_model
import test_bad_input
import test_budget
import test_int8
import test_int8_training
import test_operators
import test_random_graphs
import test_runtime
import test_speed_paths
import test_training

from support.arm.emulation import Driver, EmulatedExecutable
from support.arm.toolchains import TOOLCHAINS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=TOOLCHAINS, ids=lambda toolchain: toolchain.isa)
def driver(request, tmp_path_factory):
    toolchain = request.param
    if missing := toolchain.missing_packages():
        pytest.skip(f"to test {toolchain.isa}, run: apt-get install {' '.join(missing)}")
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent  # the workers share one build
    driver = Driver(toolchain.isa, toolchain.build_driver(folder / toolchain.isa))
    yield driver
    assert driver.stop() == 0


@pytest.fixture(autouse=True)
def isa(driver, monkeypatch):
    """Takes the place of conftest.py's: Programs are compiled for Arm, and run by the driver."""
    stand_in = functools.partial(EmulatedExecutable, driver)
    monkeypatch.setattr("circlet.runtime.engine.Executable", stand_in)
    monkeypatch.setattr("circlet.kernels.target.usable_instruction_sets", lambda: [driver.isa])
    monkeypatch.setenv("CIRCLET_ISA", driver.isa)
    earlier_requests = driver.requests
    yield driver.isa
    assert driver.requests > earlier_requests, "nothing ran under emulation"


test_int8_kernels_match_litert = test_int8.test_kernels_and_numpy_match_litert
test_int8_ties = test_int8.test_sums_next_to_a_tie_round_as_in_litert
test_quantizing = test_int8.test_floats_are_quantized_as_litert_does
test_straight_through = test_int8_training.test_gradients_pass_straight_through
test_fused_update = (
    test_budget.test_a_fused_update_gives_the_same_training_without_holding_all_gradients
)
test_narrow_weights = test_budget.test_narrow_frozen_weights_are_widened_when_wanted_and_not_kept
test_sliding_depthwise = test_speed_paths.test_sliding_depthwise_filters_at_every_kind_of_border
test_kernels_match_numpy = test_operators.test_kernels_match_numpy
test_random_outputs_and_gradients = test_random_graphs.test_outputs_and_gradients
test_functions_are_accurate = test_runtime.test_functions_are_accurate_over_their_whole_range
test_functions_at_their_limits = test_runtime.test_functions_at_their_limits
test_an_infinite_gradient_changes_nothing = (
    test_bad_input.test_an_infinite_gradient_under_a_finite_loss_changes_nothing
)
test_bad_integers_change_nothing = test_any_model.test_bad_integers_change_nothing
test_loss_and_its_gradient = test_training.test_loss_and_its_gradient
test_confidently_wrong_answers = (
    test_training.test_confidently_wrong_answers_keep_their_loss_and_gradient
)
test_optimizer_follows_its_formula = test_training.test_optimizer_follows_its_formula
test_fit_is_steps_in_order = test_training.test_fit_is_steps_in_order_with_a_short_last_batch
test_the_seed_decides_every_bit = test_training.test_the_seed_decides_every_bit
