"""`make pretrained` puts the model of `make train` in the package, with fewer logged episodes, to stay within 3 MB."""

from dataclasses import replace
from pathlib import Path

import metamodel
from metamodel.config_files import overlay
from metamodel.data.sampler import sample_episodes
from metamodel.seeds import torch_rng

MEMORY_ROWS = 6_000

model = metamodel.load("runs/hopper_param")
config = overlay(model.config, {"adapt": {"memory_rows": MEMORY_ROWS}})
memory = sample_episodes(model.memory, MEMORY_ROWS, 0.5, torch_rng(config.seed, "memory"))
replace(model, config=config, memory=memory).save(Path("configs/pretrained/hopper_param.safetensors"))
