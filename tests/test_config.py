"""Settings: how they are layered, checked and stored."""

import re
from dataclasses import asdict
from importlib.resources import files
from typing import get_args

import numpy as np
import pytest

from metamodel.config import Config, Preset
from metamodel.config_files import assignments, build_config, config_text, overlay, read_table
from metamodel.envs.registry import FAMILIES
from metamodel.errors import MetamodelError


def typed(*settings):
    return build_config(*assignments(settings))


def shipped(folder):
    return {file.name.removesuffix(".toml") for file in (files("metamodel.configs") / folder).iterdir()}


@pytest.mark.parametrize("preset", get_args(Preset))
def test_shipped_settings_survive_their_own_file(tmp_path, preset):
    for family in FAMILIES:
        config = typed(f"env={family}", f"preset={preset}", "tasks.ood.x=[[0, 1], [2, 3]]", "data=C:\\é logs")
        (tmp_path / "config.toml").write_text(config_text(config), encoding="utf-8")
        assert overlay(Config(), read_table(tmp_path / "config.toml")) == config


def test_every_shipped_file_has_a_name_that_finds_it():
    assert shipped("families") <= FAMILIES.keys()
    assert shipped("presets") == {*get_args(Preset)} - {"default"}


def test_later_layers_win_and_leave_the_rest():
    family = typed("env=point_goal")
    assert family.collect.learner != Config().collect.learner
    config = typed("env=point_goal", "collect.learner.batch=7", "collect.learner.batch=9")
    assert asdict(config.collect.learner) == asdict(family.collect.learner) | {"batch": 9}
    assert typed("env=point_goal", "preset=smoke").model.updates < family.model.updates
    assert typed("model.updates=99999", "preset=smoke").model.updates == 99999
    assert typed("tasks.train.a=[0, 1]", "tasks.train.b=[[2, 3]]").tasks.train == {"a": ((0, 1),), "b": ((2, 3),)}


def test_a_small_preset_never_enlarges_a_small_family():
    assert typed("env=point_goal", "preset=quick").collect.steps == typed("env=point_goal").collect.steps
    assert typed("env=hopper_param", "preset=quick").collect.steps < typed("env=hopper_param").collect.steps


def test_numbers_count_by_their_value():
    config = build_config(
        {"seed": np.int64(3), "model": {"updates": 1e4, "learning_rate": 1, "held_out": np.float32(0.25)}}
    )
    values = config.seed, config.model.updates, config.model.learning_rate, config.model.held_out
    assert list(map(repr, values)) == ["3", "10000", "1.0", "0.25"]


def test_columns_by_number_and_a_single_name():
    columns = typed("columns.obs=[2, 'y']", "columns.action=u", "columns.time=1").columns
    assert (columns.obs, columns.action, columns.time) == (("2", "y"), ("u",), "1")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("modle.updates=1", "unknown setting 'modle'; did you mean model?"),
        ("model.learning-rate=1", "did you mean model.learning_rate?"),
        ("mpc.xyz=1", "choose from optimiser, horizon"),
        ("model=5", "model is a section"),
        ("seed.x=5", "seed must be a whole number"),
        ("model.updates=0", "model.updates must be 1 or more, not 0"),
        ("model.updates=2.5", "must be a whole number, not 2.5"),
        ("model.updates=true", "must be a whole number, not True"),
        ("model.updates='5'", "must be a whole number, not '5'"),
        ("model.updates=inf", "must be a whole number, not inf"),
        ("model.learning_rate=0", "must be above 0"),
        ("model.learning_rate=nan", "must be a number, not nan"),
        ("policy.learner.discount=1", "must be from 0 to 0.9999"),
        ("adapt.fit=1", "must be true or false"),
        ("env=5", "must be text in quotes"),
        ("preset=huge", "must be one of smoke, quick"),
        ("evaluation.planners=[]", "one or more"),
        ("evaluation.planners=['best']", "must be one of policy, mpc, guided"),
        ("tasks.train=[0, 1]", "tasks.train is a section"),
        ("tasks.train.speed=2", "must be [low, high]"),
        ("tasks.train.speed=[0, 'pi']", "tasks.train.speed must be a number, not 'pi'"),
        ("tasks.further.far=[{speed=[0, 'pi']}]", "tasks.further.far.speed must be a number, not 'pi'"),
        ("tasks.further.far.speed=2", "tasks.further.far.speed must be [low, high]"),
        ("model.history=long", "model.history must be auto, not 'long'"),
        ("model.history=2000", "model.history must be from 0 to 1000, not 2000"),
        ("columns.obs=[true]", "columns.obs must be text in quotes"),
    ],
)
def test_bad_settings_are_named(setting, message):
    with pytest.raises(MetamodelError, match=re.escape(message)):
        typed(setting)


def test_files_as_editors_save_them(tmp_path):
    path, text = tmp_path / "my.toml", 'data = "données"\r\n[model]\r\nupdates = 5'
    path.write_bytes(text.encode("utf-8-sig"))
    assert read_table(path) == {"data": "données", "model": {"updates": 5}}
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(MetamodelError, match="save it as UTF-8"):
        read_table(path)
    path.write_text("[model]\nupdates: 5\n")
    with pytest.raises(MetamodelError, match=r"my\.toml.*line 2"):
        read_table(path)
