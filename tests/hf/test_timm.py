"""What tells timm's checkpoints apart. timm itself needs torchvision, which the tests do without."""

import json
from types import SimpleNamespace

import pytest
from torch import nn

from shardtrain.errors import UserError
from shardtrain.hf.heads import class_parameters
from shardtrain.hf.processor import has_processor


class Wrapper(nn.Module):
    """As transformers' TimmWrapperForImageClassification, whose head is inside its base model."""

    config, base_model = SimpleNamespace(num_labels=3), property(lambda self: self.timm_model)

    def __init__(self, heads):
        super().__init__()
        self.timm_model = nn.ModuleDict({name: nn.Linear(8, 3) for name in ("stem", *heads)})
        found = tuple(self.timm_model[name] for name in heads)
        self.timm_model.get_classifier = lambda: found if len(found) > 1 else found[0]


@pytest.mark.parametrize("heads", [["fc"], ["head", "head_dist"]])
def test_the_head_is_the_one_that_the_model_names(heads):
    expected = [f"timm_model.{head}.{key}" for head in heads for key in ("weight", "bias")]
    assert class_parameters(Wrapper(heads)) == expected


@pytest.mark.parametrize("config", [{"pretrained_cfg": {"mean": [0.5] * 3}}, {}])
def test_its_preprocessing_is_in_its_config(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert has_processor(str(tmp_path)) == bool(config)


def test_a_damaged_config_is_named(tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(UserError, match=r"Cannot read .*config\.json"):
        has_processor(str(tmp_path))
