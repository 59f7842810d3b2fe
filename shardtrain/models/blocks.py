"""Finding a model's repeated blocks: the units of sharding, recomputation and compilation."""

from collections import Counter
from fnmatch import fnmatchcase

from torch import nn

from shardtrain.errors import UserError
from shardtrain.hf.internals import block_class_names

# A single layer in a list may be one of several heads, which not every rank calls. Only size justifies
# making it a unit of its own.
LARGE_LAYER = 2**20


def find_blocks(model: nn.Module, patterns: list[str] | None = None) -> list[nn.Module]:
    """The outermost modules that match, or else belong to a list of layers, and share no parameter."""
    names = {module: name for name, module in model.named_modules()}
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    declared = block_class_names(model)

    def is_block(module: nn.Module, parent: nn.Module) -> bool:
        own = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
        if not own or any(uses[key] != count for key, count in own.items()):
            return False
        if patterns is not None:
            return any(fnmatchcase(names[module], pattern) for pattern in patterns)
        if type(module).__name__ in declared:
            return True
        if not isinstance(parent, nn.ModuleList | nn.Sequential):
            return False
        if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict):
            return False  # never called, so hooks on it would never run
        return (
            any(True for _ in module.children()) or sum(p.numel() for p in module.parameters()) >= LARGE_LAYER
        )

    def search(parent: nn.Module) -> list[nn.Module]:
        return [
            block
            for child in parent.children()
            for block in ([child] if is_block(child, parent) else search(child))
        ]

    blocks = search(model)
    for pattern in patterns or ():
        if not any(fnmatchcase(names[block], pattern) for block in blocks):
            raise UserError(f"backend.blocks: '{pattern}' matches no module with parameters of its own.")
    return blocks
