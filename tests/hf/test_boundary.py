"""What an import rule cannot hold: where transformers and peft are named, and how a model is changed."""

import re
import tomllib
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch import nn

from shardtrain.errors import RunError
from shardtrain.hf import internals
from shardtrain.transforms import Transform, patched, replace_forward

ROOT = Path(__file__).parents[2]
SOURCES = {
    path.relative_to(ROOT / "shardtrain").as_posix(): path.read_text(encoding="utf-8")
    for path in (ROOT / "shardtrain").rglob("*.py")
}
PRIVATE = (
    r"[.\"]_(attn_implementation|experts_implementation|supports_|no_split_modules|init_weights|keys_to_ignore"
    r"|tied_weights|loss_function|apply_gate|disable_adapters|did_swap|global_mapping|active_collector)"
    r"|\.lora_[AB\"]|\"lora_[AB]|\"\.base_layer|load_balancing_loss_func"
)
RULES = {  # a pattern, and the only files or folders that may hold it
    "code is not read as data": (r"getsource|getfile|__code__|\bco_(names|consts)|modeling_\*", ()),
    "nothing is mocked": (r"unittest", ()),
    "private names": (PRIVATE, ("hf/internals.py",)),
    "models": (r"(require|private_module)\(\s*\"(transformers|peft)", ("hf/", "data/", "hub.py")),
    "forwards": (r"\.forward(, \S+)? = |\"forward\", ", ("transforms.py",)),
}


@pytest.mark.parametrize("rule", RULES)
def test_only_its_home_holds(rule):
    pattern, home = RULES[rule]
    found = {name: re.search(pattern, text) for name, text in SOURCES.items() if not name.startswith(home)}
    assert not {name: match[0] for name, match in found.items() if match}


def test_the_versions_that_an_error_names_are_those_that_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert set(internals.TESTED) <= set(project["optional-dependencies"]["hf"])


def test_a_private_name_that_is_gone_is_not_set_in_silence():
    with pytest.raises(RunError, match=r"_attn_implementation.*pip install 'transformers>="):
        internals.set_attention_name(SimpleNamespace(), "sdpa")


def test_transforms_keep_their_order():
    replace_forward(layer := nn.Identity(), Transform.SPLIT, abs)
    with pytest.raises(AssertionError, match="CAST must be applied before SPLIT"):
        replace_forward(layer, Transform.CAST, round)
    assert layer(-1.5) == 1.5


def test_a_patch_leaves_no_trace_even_after_an_error():
    before = dict(vars(layer := nn.Identity()))
    with pytest.raises(ZeroDivisionError), ExitStack() as stack, patched(layer, "training", False):
        replace_forward(layer, Transform.REPLAY, lambda x: 1 / x, until=stack)
        layer(0)
    assert vars(layer) == before
