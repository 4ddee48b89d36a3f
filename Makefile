# PYTHON selects the interpreter that .venv is made from; EXTRA=cell-gpu installs ONNX Runtime for CUDA.
.PHONY: setup system browser test test-all lint demo clean

TEST_MARKERS = not slow
VENV_STAMP := .venv/.installed
NODES_STAMP := ros2_ws/install/.built
CHROMIUM := $(if $(shell grep -s ^ID=ubuntu /etc/os-release; command -v chromium-browser),chromium-browser,chromium)
SOURCE_WORKSPACE := . ros2_ws/install/local_setup.sh &&

setup: $(NODES_STAMP)

test: setup browser
	$(SOURCE_WORKSPACE) OMP_NUM_THREADS=1 .venv/bin/python -m pytest -n 3 --dist worksteal -m "$(TEST_MARKERS)" $(ARGS)

test-all: TEST_MARKERS =
test-all: test

lint: $(VENV_STAMP)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	PYTHONPATH=ros2_ws/src/cefhri .venv/bin/lint-imports --no-cache --no-logo
	.venv/bin/mypy

demo: setup
	.venv/bin/cefhri demo $(ARGS)

clean:
	rm -rf .venv ros2_ws/build ros2_ws/install

system:
	@scripts/check-venv.sh
	@scripts/install-system.sh

browser:
	@scripts/install-system.sh $(CHROMIUM)

$(VENV_STAMP): pyproject.toml .python-version $(wildcard scripts/requirements*.txt) | system
	scripts/install-python.sh
	@touch $@

$(NODES_STAMP): $(VENV_STAMP) $(shell find launch ros2_ws/src -type f -not -name '*.pyc')
	scripts/build-ros.sh
	@touch $@
