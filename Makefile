PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
C_SOURCES := $(shell find src -name '*.c' -o -name '*.h')
BUILD_RULES := CMakeLists.txt src/circlet/kernels/c/isa/sets.json

.PHONY: demo test test-slow test-lowest fuzz fuzz-plain dist check-wheel lint format bench examples language-model clean

demo: $(VENV)/.built
	$(BIN)/circlet demo

# Many tests start the command, which is far quicker with bytecode, even where Python writes none.
test: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow'

test-slow: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/pytest -n 2 --dist worksteal -m slow

# Builds and tests with the oldest packages that pyproject.toml allows. Flower would lift cffi and
# rich above the core's floors, hence the overrides. The tests are those that lean on the packages.
LOWEST_TESTS ?= $(addprefix tests/,cli data report test_compatibility.py fleet/test_rounds.py \
	formats/checkpoints formats/weights $(patsubst %,formats/onnx/test_%.py,files nodes qdq) \
	quant/test_inference.py training/test_step.py)

.venv-lowest/.built: pyproject.toml tools/lowest_versions.py $(BUILD_RULES) $(C_SOURCES) | $(VENV)/.tools
	$(PIP) packaging uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/python tools/lowest_versions.py > $(@D)/lowest.txt
	grep -E '^(cffi|rich)=' $(@D)/lowest.txt > $(@D)/overrides.txt
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D) --constraints $(@D)/lowest.txt \
		--build-constraints $(@D)/lowest.txt --overrides $(@D)/overrides.txt --editable '.[all,test]'
	touch $@

test-lowest: .venv-lowest/.built
	.venv-lowest/bin/pytest -n 2 --dist worksteal -m 'not slow' $(LOWEST_TESTS)

# See docs/reference/limits.md. The library is built again, with the sanitizers, for a venv of its own.
FUZZ_SECONDS ?= 60
FUZZ_STALL ?= 1000
FUZZ_TARGETS ?=
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all

fuzz: .venv-fuzz/.sanitized
	PYTHONPATH=tests .venv-fuzz/bin/python -m fuzzing --seconds $(FUZZ_SECONDS) --stall $(FUZZ_STALL) $(FUZZ_TARGETS)

fuzz-plain: $(VENV)/.built $(VENV)/.extra-test
	PYTHONPATH=tests $(BIN)/python -m fuzzing.plain --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

.venv-fuzz/.sanitized: $(BUILD_RULES) $(C_SOURCES)
	test -d $(@D) || $(PYTHON) -m venv $(@D)
	CC=gcc CFLAGS='$(SANITIZE) -g1' $(@D)/bin/python -m pip install --quiet \
		--disable-pip-version-check -Cbuild-dir=build/sanitized -Cinstall.strip=false \
		-Ccmake.define.CIRCLET_KERNEL_OPTIMIZATION=-O0 --editable '.[test]' atheris
	touch $@

dist: $(VENV)/.tools
	$(PIP) build
	rm -rf dist
	$(BIN)/python -m build

check-wheel: dist
	$(BIN)/python tools/check_install.py $(PYTHON) dist/*.whl

lint: $(VENV)/.built $(VENV)/.extra-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

format: $(VENV)/.extra-lint
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(C_SOURCES)

# Each peer has a venv of its own, since ONNX Runtime training needs old NumPy and onnx versions.
PEERS := torch jax ort
PACKAGES_torch := torch==2.13.0 numpy
PACKAGES_tf := tensorflow-cpu==2.22.1
PACKAGES_jax := jax==0.10.2
PACKAGES_ort := onnxruntime-training-cpu==1.19.2 onnx==1.16.2 'numpy<2'

# See docs/reference/performance.md, also for the options that BENCH_FLAGS takes.
bench: $(VENV)/.built $(VENV)/.extra-test $(PEERS:%=.venv-%/.peer)
	$(BIN)/python -m benchmarks.compare \
		$(foreach peer,$(PEERS),--$(peer)-python .venv-$(peer)/bin/python) $(BENCH_FLAGS)

.venv-%/.peer:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check $(PACKAGES_$*)
	touch $@

# Downloads two pretrained models; see examples/README.md.
examples:
	test -d .venv-examples || $(PYTHON) -m venv .venv-examples
	.venv-examples/bin/python -m pip install --quiet '.[onnx]' -r examples/requirements.txt
	.venv-examples/bin/python examples/minilm.py
	.venv-examples/bin/python examples/resnet18.py

# Its packages need another version of tokenizers than the others'. E2E is the path of devset.csv.
language-model:
	test -d .venv-language || $(PYTHON) -m venv .venv-language
	.venv-language/bin/python -m pip install --quiet '.[onnx,text]' -r examples/language_model/requirements.txt
	.venv-language/bin/python examples/language_model/agreement.py
	$(if $(E2E),.venv-language/bin/python examples/language_model/restaurants.py "$(E2E)")

clean:
	rm -rf $(VENV) $(PEERS:%=.venv-%) .venv-examples .venv-language .venv-fuzz .venv-lowest build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The build tools live in the venv, so that a change to the C sources rebuilds only what it touches.
$(VENV)/.tools: | $(BIN)/python
	$(PIP) scikit-build-core cffi setuptools cmake ninja
	touch $@

$(VENV)/.built: $(VENV)/.tools pyproject.toml $(BUILD_RULES) $(C_SOURCES)
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) --no-build-isolation -Cbuild-dir=build --editable .
	touch $@

$(VENV)/.extra-%: pyproject.toml | $(VENV)/.built
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) --no-build-isolation -Cbuild-dir=build --editable '.[$*]'
	touch $@
