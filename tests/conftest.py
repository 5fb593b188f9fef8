import functools
import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from circlet.kernels import INSTRUCTION_SETS, host_target
from circlet.runtime import executable
from circlet.runtime.executable import Executable
from support.arm.emulation import Driver, EmulatedExecutable
from support.arm.marks import HOST_SETS

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Flower reads these on import.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

# A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# At its default of 700 objects, the collector runs many times in each compilation.
gc.set_threshold(20_000)

GUARD_BYTES = 256
NAN_BYTE = 0xFF
INTACT_GUARD = bytes([NAN_BYTE]) * GUARD_BYTES


@pytest.fixture(autouse=True)
def hostile_arena(monkeypatch):
    """Every native run starts in a workspace full of NaN, and must leave the guards around it."""
    blocks = []
    allocate, run = executable.allocate, Executable.run

    def guarded_allocate(size):
        block = allocate(size + 2 * GUARD_BYTES)
        block.fill(NAN_BYTE)
        blocks.append(block)
        del blocks[:-16]
        return block[GUARD_BYTES : GUARD_BYTES + size]

    def checked_run(self, *args, **kwargs):
        self.workspace.fill(NAN_BYTE)
        status = run(self, *args, **kwargs)
        for block in blocks:
            for guard in (block[:GUARD_BYTES], block[-GUARD_BYTES:]):
                assert guard.tobytes() == INTACT_GUARD, "a kernel wrote outside the arena"
        return status

    monkeypatch.setattr(executable, "allocate", guarded_allocate)
    monkeypatch.setattr(Executable, "run", checked_run)


@pytest.fixture(scope="session")
def arm_driver(tmp_path_factory):
    """Gives a toolchain's driver, which is built when a test first asks for it."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent  # the workers share one build
    drivers = {}

    def driver_of(toolchain):
        name = toolchain.isa
        if missing := toolchain.missing_packages():
            pytest.skip(f"to test {name}, run: apt-get install {' '.join(missing)}")
        if name not in drivers:
            built = INSTRUCTION_SETS[name].plain.name  # one library has both
            drivers[name] = Driver(name, toolchain.build_driver(folder / built))
        return drivers[name]

    yield driver_of
    statuses = [driver.stop() for driver in drivers.values()]
    assert not any(statuses)


@pytest.fixture(params=HOST_SETS)
def isa(request, monkeypatch, arm_driver):
    """An instruction set of the host's, or an emulated one (support/arm/marks.py)."""
    if isinstance(request.param, str):
        monkeypatch.setenv("CIRCLET_ISA", request.param)
        yield request.param
        return
    driver = arm_driver(request.param)
    stand_in = functools.partial(EmulatedExecutable, driver)
    monkeypatch.setattr("circlet.runtime.engine.Executable", stand_in)
    monkeypatch.setattr("circlet.kernels.target.usable_instruction_sets", lambda: [driver.isa])
    monkeypatch.setenv("CIRCLET_ISA", driver.isa)
    earlier_requests = driver.requests
    yield driver.isa
    assert driver.requests > earlier_requests, "nothing ran under emulation"


@pytest.fixture(scope="session")
def corpus():
    folder = os.environ.get("CIRCLET_CORPUS")
    if not folder:
        pytest.skip("set CIRCLET_CORPUS to the folder of real models and data")
    return Path(folder)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests stay to the end, so the collector need not scan them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()  # the two move everything into the oldest generation, unscanned
        gc.unfreeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Real models, and instruction sets besides the plainest and the best, are slow tests."""
    quick = ("generic", host_target(1).isa.name)
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "corpus" in item.fixturenames or parameters.get("isa", quick[0]) not in quick:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CIRCLET_NO_SKIPS"):
        report.outcome = "failed"
    return report
