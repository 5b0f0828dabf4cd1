"""`make pretrained` puts the models of the runs that it names in the package, each within 3 MB."""

import sys
from dataclasses import replace
from pathlib import Path

import metamodel
from metamodel.config_files import overlay
from metamodel.data.sampler import sample_episodes
from metamodel.seeds import torch_rng

MEMORY_ROWS = 6_000  # of the logged episodes that an agent rehearses

for model in map(metamodel.load, sys.argv[1:]):
    config = overlay(model.config, {"adapt": {"memory_rows": MEMORY_ROWS}})
    memory = sample_episodes(model.memory, MEMORY_ROWS, 0.5, torch_rng(config.seed, "memory"))
    replace(model, config=config, memory=memory).save(Path(f"configs/pretrained/{config.env}.safetensors"))
