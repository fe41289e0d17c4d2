PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
DEVICE ?= cuda
OUT ?= build/gpu-check
BENCHMARKS ?= claims control_plane features fleet many_models
BIN := .venv/bin
CLIENTS := .venv-clients
DRAFTERS := .venv-drafters
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt
SITE_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
HAS_TORCH := import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))
PROTOC = $(BIN)/python -m grpc_tools.protoc -Ioctavo_proto=proto --python_out=$(1) --pyi_out=$(1) \
	--grpc_python_out=$(1) octavo_proto/engine.proto

.PHONY: install run test test-exhaustive lint generate gpu-check chaos bench race clients drafters

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) -e '.[test]'
	touch $@

.venv/.lint-installed: .venv/.installed
	$(PIP_INSTALL) -e '.[lint]'
	touch $@

# An environment for a folder of checks/. It sees the packages of the first, so that torch is not installed twice.
# It takes no constraints.txt, since some of its packages need older versions.
$(CLIENTS)/.installed $(DRAFTERS)/.installed: .venv-%/.installed: .venv/.installed checks/%/requirements.txt
	$(BIN)/python -m venv $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python -c '$(SITE_PACKAGES)')')" \
		> "$$($(@D)/bin/python -c '$(SITE_PACKAGES)')/default_install.pth"
	$(@D)/bin/python -m pip install --disable-pip-version-check -r checks/$*/requirements.txt
	touch $@

run: install
	exec $(BIN)/octavo serve '$(MODEL)' $(ARGS)

# Reordering would leave the files with the fewest tests for last, and those are slow ones, which start servers.
test: install
	$(BIN)/pytest $(or $(ARGS),--numprocesses 2 --dist loadfile --no-loadscope-reorder)

test-exhaustive: install
	$(BIN)/pytest -m exhaustive $(or $(ARGS),--numprocesses 2 --dist loadgroup)

chaos: install
	$(BIN)/python -m benchmarks.chaos $(ARGS)

bench: install
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name $(ARGS) || exit; done

race: install
	$(BIN)/python -m benchmarks.race $(ARGS)

$(CLIENTS)/.agents-installed: $(CLIENTS)/.installed Makefile
	npm install --prefix $(CLIENTS) --no-save @openai/codex@0.177.4 opencode-ai@1.19.5
	touch $@

clients: $(CLIENTS)/.agents-installed
	$(CLIENTS)/bin/python -m pytest checks/clients -rP --timeout 900 $(ARGS)

drafters: $(DRAFTERS)/.installed
	$(DRAFTERS)/bin/python -m pytest checks/drafters $(ARGS)

# Installs nothing unless it must, since a GPU machine may have its own torch and no network.
gpu-check:
	@if test -x $(BIN)/python; then python=$(BIN)/python; \
	elif $(PYTHON) -c '$(HAS_TORCH)'; then python=$(PYTHON); \
	else $(MAKE) install && python=$(BIN)/python; fi && \
	$$python -m benchmarks.gpu_check $(DEVICE) --out '$(OUT)' $(if $(MINUTES),--minutes $(MINUTES)) --stages $(STAGES)

lint: .venv/.lint-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && $(call PROTOC,$$fresh) && \
	for stub in $$fresh/octavo_proto/*; do \
		cmp $$stub proto/octavo_proto/$$(basename $$stub) || { echo 'stale gRPC stubs: run make generate'; exit 1; }; \
	done

# Rewrites what derives from the source: the gRPC stubs and the flag tables.
generate: .venv/.lint-installed
	$(call PROTOC,proto)
	$(BIN)/python -m octavo._flag_docs docs/configuration.md

include kubernetes.mk
