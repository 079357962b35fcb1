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

sweep: $(NOX)
	$(NOX) --parallel $(JOBS) --sessions long_tail sweep portability installs
	$(NOX) --sessions docs

soak: $(NOX)
	$(NOX) --sessions soak

bench: $(NOX)
	$(NOX) --sessions bench_start bench

docs: $(NOX)
	$(NOX) --sessions docs

$(NOX):
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet nox==2026.10.20 filelock
