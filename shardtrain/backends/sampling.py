"""Letting a model write, on any engine, from the weights that it is training."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from shardtrain.distributed.mesh import Mesh
from shardtrain.sampling.peers import Peers
from shardtrain.sampling.sampler import free_memory
from shardtrain.transforms import patched

_ENGINES = ("torch.distributed.fsdp", "deepspeed.", "shardtrain.backends.")


def agreed_free_memory(mesh: Mesh) -> int:
    """The least of any rank's, so that all take the same decisions."""
    world = mesh.world
    sharers = world.size if world.device.type == "cpu" else 1
    return min(Peers(mesh).gather(free_memory(world.device) // sharers))


@contextmanager
def without_engine_hooks(model: nn.Module) -> Iterator[None]:
    """Inside, calls of the model gather and free nothing, and leave no trace in a sharded engine."""

    def is_kept(hook: Callable[..., object]) -> bool:
        return not getattr(hook, "__module__", "").startswith(_ENGINES)

    with ExitStack() as stack:
        for module in model.modules():
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                if hooks := getattr(module, name):
                    kept = type(hooks)((key, hook) for key, hook in hooks.items() if is_kept(hook))
                    stack.enter_context(patched(module, name, kept))
        yield
