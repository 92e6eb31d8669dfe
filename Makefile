BIN := .venv/bin
# Three workers keep two cores busy, since the tests of real networks mostly wait for blocks.
PYTEST := $(BIN)/pytest -n 3 --dist loadgroup --no-loadscope-reorder
ANVIL_VERSION := 1.7.1
ANVIL_STAMP := .tools/anvil-$(ANVIL_VERSION).installed

# Without cached bytecode, every test process compiles the tests and pytest's plugins again.
unexport PYTHONDONTWRITEBYTECODE

# A benchmark's JSON must stay the last line of output.
MAKEFLAGS += --no-print-directory

.PHONY: help setup demo test types default-tests test-full fuzz contracts anvil chromium nftables lock

help:
	@echo 'make demo [ARGS="..."]       run one job on a private network on this machine'
	@echo 'make test                    lint, check types and run the default tests'
	@echo 'make test-full               run the slow tests (needs npm, Chromium and nftables)'
	@echo 'make fuzz [MINUTES=10]       feed damaged input to every decoder; SEED=n replays a run'
	@echo 'make bench-NAME [DATA=DIR]   run tests/benchmarks/NAME'
	@echo 'make contracts               compile the contracts again'
	@echo 'make setup [PYTHON=PATH]     build .venv; the targets above do this when needed'
	@echo 'make lock                    rewrite requirements.lock from .venv'

setup:
	@sh scripts/setup.sh

demo: setup
	@exec $(BIN)/peertune demo $(ARGS)

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	@$(MAKE) -j 2 types default-tests

types:
	$(BIN)/mypy

default-tests:
	$(PYTEST) $(ARGS)

test-full: setup anvil chromium nftables
	$(PYTEST) -m full --chain anvil $(ARGS)

fuzz: setup
	@exec $(BIN)/python -m tests.fuzz $(if $(MINUTES),--minutes $(MINUTES)) $(if $(SEED),--seed $(SEED)) $(ARGS)

# make puts DATA, like every variable on its command line, in the environment.
bench-%: setup
	@exec $(BIN)/python -m tests.benchmarks.$(subst -,_,$*) $(ARGS)

contracts: setup
	$(BIN)/python -m contracts.build

anvil: $(ANVIL_STAMP)

$(ANVIL_STAMP):
	@command -v npm >/dev/null || { echo 'anvil is installed with npm. Install Node.js first.' >&2; exit 1; }
	@mkdir -p .tools && rm -f .tools/anvil-*.installed
	npm install --prefix .tools --ignore-scripts --no-audit --no-fund --save-exact @foundry-rs/anvil@$(ANVIL_VERSION)
	@.tools/node_modules/@foundry-rs/anvil-*/bin/anvil --version >/dev/null
	@touch $@

# Installed only where nobody has to be asked: as root, on Debian.
chromium:
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null || { \
		[ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && apt-get update -qq && \
		apt-get install -y -qq --no-install-recommends chromium fonts-dejavu-core >/dev/null; \
	} || { echo 'The dashboard is tested in Chromium. Install it first.' >&2; exit 1; }

# Elsewhere than on Linux, the test that needs it is skipped.
nftables:
	@[ "$$(uname)" != Linux ] || command -v nft >/dev/null || [ -x /usr/sbin/nft ] || { \
		[ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && apt-get update -qq && \
		apt-get install -y -qq --no-install-recommends nftables >/dev/null; \
	} || { echo 'A test builds a NAT with nftables. Install it first.' >&2; exit 1; }

# No set-up first: it would put back the versions in the old lock.
lock:
	$(BIN)/python scripts/lock.py
