"""Small logs get a small model: it learns them as well, in seconds, and plans faster."""

from ..config import Config
from ..config_files import setting, with_setting
from ..data.history import Layout
from ..data.logs import Logs

FEW_READINGS = 50_000  # rows times observed columns
SMALL = {"model.updates": 1500, "model.width": 64, "model.depth": 2, "model.rows_per_task": 16, "policy.updates": 2000}


def sized_for(logs: Logs, config: Config) -> Config:
    """Of a new run on a user's logs. What the user or a preset has set stays."""
    if config.start or config.model_free or logs.data.size * Layout.of(logs).observed > FEW_READINGS:
        return config
    for name, value in SMALL.items():
        if name not in config.asked and setting(config, name) == setting(Config(), name):
            config = with_setting(config, name, value)
    return config
