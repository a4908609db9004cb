PYTHON ?= python3
export ORT_DISABLE_TELEMETRY ?= 1
# One thread for each worker, or they spin against each other. With worksteal, a worker takes tests
# that lie together, so a module's fixtures are seldom built twice.
PYTEST = OMP_NUM_THREADS=1 $(<D)/bin/pytest -n 2 --dist worksteal

.PHONY: demo test test-webgpu test-gpu test-lowest bench

demo: .venv-demo/installed
	@mkdir -p build
	@.venv-demo/bin/bnfold fold models/digits.onnx -o build/digits.folded.onnx

test: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	$(PYTEST)

# The GPU provider's tests on a software Vulkan driver.
test-webgpu: .venv-dev/installed build/vulkan/installed
	BNFOLD_PROVIDER=webgpu ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 \
	LD_LIBRARY_PATH="$(CURDIR)/build/vulkan/lib" \
	VK_DRIVER_FILES="$$(ls "$(CURDIR)"/build/vulkan/share/vulkan/icd.d/lvp_icd.*.json)" \
	$(PYTEST) tests/gpu/test_onnx.py tests/gpu/test_float16.py

# In the environment at hand, since only its owner knows which torch and onnxruntime suit the GPU.
test-gpu:
	$(PYTHON) -m pytest -m gpu --quiet
	$(PYTHON) -m benchmarks gpu

test-lowest: .venv-lowest/installed
	$(PYTEST)

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks

build/vulkan/installed:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --channel conda-forge \
	    mesa-lavapipe libvulkan-loader
	@touch $@

.venv-dev/installed: EXTRAS = [dev]
.venv-bench/installed: EXTRAS = [bench]
.venv-lowest/installed: EXTRAS = [dev]
.venv-lowest/installed: PINS = --constraint tests/lowest.txt
.venv-lowest/installed: PYTHON = python3.10
.venv-lowest/installed: tests/lowest.txt

.venv-%/installed: pyproject.toml
	@echo "Installing into $(@D)"
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/pip install --quiet $(PINS) --editable '.$(EXTRAS)'
	@touch $@
