# Each target makes its own virtual environment, named after the extras that it installs.
PYTHON ?= python3
DOCS_VENV ?= .venv-docs
BUILD_INPUTS := setup.cfg setup.py pyproject.toml $(shell find kernels/cpu -type f)

# Nothing is compiled at installation, so without Python's cache each import of GPy takes seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test demo docs bench clean
.PRECIOUS: .venv-%/installed

test: .venv-test/installed
	OPENBLAS_NUM_THREADS=1 PSISTATS_EMULATOR_STORE=$(CURDIR)/.venv-test \
		.venv-test/bin/python -m pytest -q -n auto --dist worksteal -m 'not slow' $(ARGS)

demo: .venv-demo/installed
	.venv-demo/bin/python examples/digits.py $(ARGS)

docs: $(DOCS_VENV)/installed
	$(DOCS_VENV)/bin/python -m sphinx --quiet --fail-on-warning --fresh-env docs build/docs
	@echo "The manual starts at build/docs/index.html"

bench: .venv-bench/installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv-%/installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv .venv-$*
	@echo "Installing psistats[$*]. This takes a minute or two, once."
	.venv-$*/bin/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

clean:
	rm -rf .venv-* build dist *.egg-info psistats/backends/libpsi_*
