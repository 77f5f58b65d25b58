PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Tests start hundreds of processes, each of which would compile the project anew.
unexport PYTHONDONTWRITEBYTECODE
S3_SERVER := build/seaweedfs
PYTEST := PATH="$$PATH:$(abspath $(S3_SERVER))/bin" OMP_NUM_THREADS=1 $(BIN)/python -m pytest

.PHONY: demo install models s3-server test test-slow test-cuda test-cluster test-floors soak peers lint docs constraints

demo: install
	$(BIN)/python search/run.py --space spaces/aoclevr.yaml --test

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --upgrade pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# The published weights that some tests compare with; without them, those tests skip.
models: install
	for model in microsoft/resnet-18 facebook/dinov2-small; do \
		for file in config.json preprocessor_config.json model.safetensors; do \
			$(BIN)/hf download $$model $$file || exit; \
		done; \
	done
	$(BIN)/hf download google/siglip-base-patch16-224 config.json preprocessor_config.json \
		model.safetensors spiece.model special_tokens_map.json tokenizer.json tokenizer_config.json

# SeaweedFS, from conda-forge, is the S3 server of the cluster tests.
s3-server: $(S3_SERVER)/bin/weed

$(S3_SERVER)/bin/weed:
	micromamba create --yes --quiet --prefix $(abspath $(S3_SERVER)) --channel conda-forge seaweedfs

test: install
	$(PYTEST) -n 2 --dist loadgroup -m 'not slow and not cluster'

# The cluster tests need root, and skip without it; see docs/development.md.
test-slow: install
	$(PYTEST) -n 2 --dist loadgroup -m 'slow or cluster'

# The CUDA tests, on a simulated GPU. With a real one, `make test` runs them on that.
test-cuda: install
	PYTHONPATH=tests/simulated_gpu $(PYTEST) -n 2 tests/protoprop/training/test_cuda.py

test-cluster: install
	$(PYTEST) -m cluster tests/search/cluster

# The quick tests on the oldest versions that setup.cfg allows, in an environment of their own.
test-floors:
	$(PYTHON) -m venv --clear build/floors
	build/floors/bin/python -m pip install uv
	build/floors/bin/uv pip compile --quiet --python build/floors --resolution lowest-direct \
		--extra onnx setup.cfg --output-file build/floors/pins.txt
	build/floors/bin/uv pip install --python build/floors --constraint build/floors/pins.txt \
		--editable '.[dev]'
	OMP_NUM_THREADS=1 build/floors/bin/python -m pytest -n 2 --dist loadgroup \
		-m 'not slow and not cluster'

soak: install
	$(PYTEST) -n 2 -rP tests/search/soak.py

# The tuners that benchmarks/regret.py --peers compares with. They see our packages, not we theirs.
peers: install
	for peer in syne_tune neps; do \
		$(BIN)/python -m venv build/peers/$$peer && \
		realpath $(VENV)/lib/*/site-packages \
			> $$(realpath build/peers/$$peer/lib/*/site-packages)/project.pth || exit; \
	done
	build/peers/syne_tune/bin/pip install 'syne-tune==0.16.*' statsmodels
	build/peers/neps/bin/pip install 'neural-pipeline-search==0.17.*'

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual, as a site in build/site. A broken link or an undescribed setting is an error.
docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

constraints:
	$(PYTHON) -m venv --clear build/pins
	build/pins/bin/python -m pip install '.[dev]'
	{ grep '^#' constraints.txt; build/pins/bin/python -m pip freeze \
		| grep -Eiv '^(protoprop|nvidia-|cuda-|triton)'; } > build/constraints.txt
	mv build/constraints.txt constraints.txt
