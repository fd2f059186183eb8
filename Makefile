PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check

.PHONY: setup demo test lint bench

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt setup.py $(wildcard streamflow/kernels/*.[ch])
	$(PYTHON) -m venv .venv
	$(PIP) -c constraints.txt -e '.[voice,cluster,plot,dev]'
	touch $@

demo: setup
	mkdir -p out
	$(BIN)/streamflow say "Why is the sky blue?" --seed 1 --out out/question.wav --play
	$(BIN)/streamflow talk --in out/question.wav --seed 1 --out out/answer.wav --play

# The oldest Triton that a supported torch brings, unless this torch has brought its own.
.venv/.gpu-packages: .venv/.installed tests/gpu-packages.txt
	$(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) --no-deps triton==3.6.0
	if $(BIN)/python -c 'import torch; exit(not torch.cuda.is_available())'; \
	then $(PIP) -c constraints.txt -e '.[cuda]'; else $(PIP) --no-deps -r tests/gpu-packages.txt; fi
	touch $@

.venv/.client-packages: .venv/.installed tests/client-packages.txt
	$(PIP) --no-deps -r tests/client-packages.txt
	$(PIP) aiohttp num2words soundfile
	touch $@

# Threads that spin while they wait would starve the other test process. The tests start some two hundred
# programs, each of which would otherwise compile the sources.
test: .venv/.gpu-packages .venv/.client-packages
	$(BIN)/python -m compileall -q streamflow models
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: setup
	$(BIN)/python -m bench.voice
	$(BIN)/python -m bench.realtime
	$(BIN)/python -m bench.qwen3_omni
	$(BIN)/python -m bench.orpheus
	$(BIN)/python -m bench.pi05
	$(BIN)/python -m bench.vjepa2_ac
