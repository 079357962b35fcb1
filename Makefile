PYTHON ?= python3
JOBS ?= 2
NOX := .venv/bin/nox

.PHONY: test demo lint sweep soak bench docs

test: $(NOX)
	$(NOX) --parallel $(JOBS) --sessions integration unit

demo: $(NOX)
	$(NOX) --sessions demo

lint: $(NOX)
	$(NOX) --sessions lint

# The unit tests come last, because one of them compares the docs with the results.
sweep: $(NOX)
	$(NOX) --parallel $(JOBS) --sessions long_tail sweep installs
	$(NOX) --sessions docs
	$(NOX) --parallel $(JOBS) --sessions portability

soak: $(NOX)
	$(NOX) --sessions soak

bench: $(NOX)
	$(NOX) --sessions bench_start bench

docs: $(NOX)
	$(NOX) --sessions docs

$(NOX):
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet nox==2026.10.20 filelock
