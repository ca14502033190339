PYTHON ?= python3
BIN := .venv/bin
STUBS := client

.PHONY: demo test test-fast lint stubs check-stubs

demo: .venv/demo-installed
	$(BIN)/holdlight demo $(ARGS)

test: .venv/dev-installed
	$(BIN)/pytest $(ARGS)

test-fast: .venv/dev-installed
	$(BIN)/pytest -m "not slow" $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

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
