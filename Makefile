PYTHON ?= python3

.PHONY: demo test bench

demo: .venv-demo/installed
	@mkdir -p build
	@.venv-demo/bin/bnfold fold models/digits.onnx -o build/digits.folded.onnx

test: .venv-dev/installed
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/pytest -n 2

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks

.venv-dev/installed: EXTRAS = [dev]
.venv-bench/installed: EXTRAS = [bench]

.venv-%/installed: pyproject.toml
	@echo "Installing into $(@D)"
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/pip install --quiet --editable '.$(EXTRAS)'
	@touch $@
