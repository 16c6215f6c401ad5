PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-quick lint bench gpu-check install

demo: .venv/.train
	rm -rf out/demo
	$(BIN)/sft prepare --recipe examples/recipe.yaml
	$(BIN)/sft train out/demo/data --model $(MODEL) --out out/demo/model --max-steps 12 --batch-size 4 --learning-rate 1e-4

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-quick: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: .venv/.dev
	@if $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; then \
		export HF_HUB_OFFLINE=1; $(BIN)/pytest -n auto --maxprocesses 8 -m gpu tests/train tests/scoring && $(BIN)/python -m benchmarks train-gpu; \
	else echo "There is no GPU that torch can use, so nothing was checked."; fi

install: .venv/.train

.venv/.train: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[train]"
	touch $@

.venv/.dev: .venv/.train
	$(BIN)/pip install --quiet -c constraints.txt -e ".[train,track,dask,dev]"
	touch $@
