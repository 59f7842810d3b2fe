"""The specs, the schema and the classes name the same tasks, formats and keys."""

from typing import get_args

from shardtrain.config.schema.data import DataConfig, Format
from shardtrain.config.schema.task import TASKS, Name, TaskConfig
from shardtrain.data.formats import FORMATS
from shardtrain.tasks import TASK_CLASSES


def test_every_task_has_a_spec_and_a_class():
    assert set(get_args(Name)) == TASKS.keys() == TASK_CLASSES.keys() - {None}


def test_every_format_has_one_default_task_and_a_reader_for_each_of_its_tasks():
    defaults = [name for spec in TASKS.values() if spec.is_default for name in spec.formats]
    assert sorted(defaults) == sorted(get_args(Format))
    for name, spec in TASKS.items():
        assert set(spec.formats) <= {*FORMATS, *TASK_CLASSES[name].readers}


def test_the_specs_list_the_keys_that_the_schema_has():
    assert {key for spec in TASKS.values() for key in spec.keys} == TaskConfig.model_fields.keys() - {"name"}
    assert {key for spec in TASKS.values() for key in spec.data_keys} <= DataConfig.model_fields.keys()
