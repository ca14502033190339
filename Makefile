PYTHON ?= python3
BIN := .venv/bin
STUBS := client
PARALLEL ?= -n 2 --dist loadfile

BENCHMARKS ?= logging_cost acknowledgements restart transcripts reads harness_reads time_lost trainer_step compare commands many watch why_scale hold_budget

.PHONY: bench demo docs test test-all test-fast lint stubs check-stubs

demo: .venv/demo-installed
	$(BIN)/holdlight demo $(ARGS)

test: .venv/dev-installed .venv-harness/installed
	$(BIN)/pytest $(PARALLEL) -m "not families" $(ARGS)

test-all: .venv/dev-installed .venv-harness/installed
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-fast: .venv/dev-installed
	$(BIN)/pytest $(PARALLEL) -m "not slow" $(ARGS)

bench: .venv/dev-installed .venv-peers/installed .venv-lm-eval/installed .venv-harness/installed
	@for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py $(ARGS) || exit; done

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev-installed
	$(BIN)/python docs/generate.py

stubs: .venv-protoc/installed
	.venv-protoc/bin/python -m grpc_tools.protoc -I proto \
		--python_out=$(STUBS) --pyi_out=$(STUBS) --grpc_python_out=$(STUBS) proto/holdlight/v1/*.proto

check-stubs:
	fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(MAKE) stubs STUBS="$$fresh" && \
		diff -r -x __init__.py -x __pycache__ "$$fresh/holdlight/v1" client/holdlight/v1

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%-installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e ".[$*]"
	touch $@

# Stubs from this release import on protobuf 4.25 and every later one; newer stubs do not.
.venv-protoc/installed:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install -q grpcio-tools==1.62.3 grpcio==1.62.3 "protobuf==4.25.*" "setuptools<81"
	touch $@

# Inspect's pins conflict with the project's, and a harness may live in any environment.
.venv-harness/installed:
	$(PYTHON) -m venv .venv-harness
	.venv-harness/bin/pip install -q inspect-ai==0.3.299 openai==3.77.0 "lm-eval[api]==0.4.13"
	touch $@

.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install -q trackio==0.47.1 wandb==0.32.0 mlflow-skinny==3.19.0 pandas sqlalchemy alembic psutil
	touch $@

# It must run on the project's own vLLM, and add nothing to what the project's tests import.
SITE := -c "import sysconfig; print(sysconfig.get_path('purelib'))"
.venv-lm-eval/installed: | .venv/dev-installed
	$(PYTHON) -m venv .venv-lm-eval
	$(BIN)/python $(SITE) > "$$(.venv-lm-eval/bin/python $(SITE))/project.pth"
	.venv-lm-eval/bin/pip install -q lm-eval==0.4.13
	touch $@
