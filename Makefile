PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt setup.py $(wildcard streamflow/kernels/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt -e '.[voice,dev]'
	touch $@

demo: setup
	mkdir -p out
	$(BIN)/streamflow say "Why is the sky blue?" --seed 1 --out out/question.wav --play
	$(BIN)/streamflow talk --in out/question.wav --seed 1 --out out/answer.wav --play

test: setup
	$(BIN)/python -m pytest $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: setup
	$(BIN)/python -m bench.voice
	$(BIN)/python -m bench.qwen3_omni
