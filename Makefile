# make train                            the main job, in a virtual environment that is made on first use
# make train ARGS="--preset quick"      with more flags
# make test                             every test; ARGS go to pytest
# make lint                             ruff and mypy
# make bench                            the benchmarks, on the run that `make train` leaves
# make gpu                              on a machine with CUDA: the tests, the main job and the learners' rates
# make experts                          the behaviour policies and oracles that ship in the package; ARGS name families
# make pretrained                       the models that ship in the package: the first runs of the study `default`

PYTHON ?= python3
ARGS =

BIN := .venv/bin
PIP := $(BIN)/python -m pip
INSTALL := $(PIP) install --constraint constraints.txt
PRETRAINED := cheetah_crippled cheetah_mass hopper_param pendulum
FIRST_SEEDS := --seed 501 --set collect.seed=501 --set tasks.seed=501

.PHONY: train test lint bench gpu experts pretrained
.NOTPARALLEL:

train: .venv/train.stamp
	$(BIN)/metamodel train --env hopper_param $(ARGS)

test: .venv/test.stamp
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

bench: .venv/test.stamp train
	$(BIN)/python -m benchmarks

gpu: test
	$(BIN)/metamodel train --env hopper_param --device cuda --out runs/gpu
	$(BIN)/python -m benchmarks --run runs/gpu --device cuda --only rates scoring training

experts: .venv/test.stamp
	$(BIN)/python results/ship_experts.py $(ARGS)

pretrained: .venv/train.stamp
	for env in $(PRETRAINED); do \
		$(BIN)/metamodel train --env $$env --out runs/pretrained/$$env $(FIRST_SEEDS) || exit; \
		cp runs/pretrained/$$env/model.safetensors configs/pretrained/$$env.safetensors || exit; \
	done
	$(BIN)/python docs/sweep_picture.py

lint: .venv/test.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("metamodel needs Python 3.11 or newer: add PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/train.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

# The tests compile the modules that they import, which is far fewer than pip would.
.venv/test.stamp: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --no-compile --editable '.[dev,minari,onnx,planners,reach,tensorboard]'
	$(INSTALL) --no-deps mbrl
	touch $@ .venv/train.stamp
