"""The step of the layout that `auto` and `fit` choose on two CPU ranks, beside that of every other that fits.

A CPU has no limit that could be set, so a layout fits here if its predicted peak does.
"""

import re
from pathlib import Path
from statistics import median

from scripts.benchmarks.common import Figures, Ratio, Settings, gpt_recipe, on_ranks, write_recipe
from scripts.benchmarks.stepping import OurLoop, interleave
from shardtrain.config.plan import plan_recipe
from shardtrain.config.ranks import Ranks
from shardtrain.distributed.world import World
from shardtrain.sizing.choice.layouts import layouts
from shardtrain.sizing.choice.search import Search
from shardtrain.sizing.devices import USABLE_SHARE, Devices
from shardtrain.sizing.traced_models import TracedModels
from shardtrain.training.inputs import open_recipe_data

SHARES = {
    "plenty": 1.0,
    "some": 0.5,
    "little": 0.15,
}  # of the way from the leanest layout's peak to the fullest's
RATIOS = [
    Ratio(f"the choice / the best, in {name} memory", f"{name}: choice", f"{name}: best", at_most=1.1)
    for name in SHARES
]


def measure(settings: Settings) -> Figures:
    return on_ranks(__name__, 2, settings)


def on_rank(world: World, folder: Path, toy: bool) -> Figures:
    recipe = gpt_recipe(*((16, 1, 8) if toy else (192, 4, 128)), micro=1)
    batch = {"train_batch_size": 2 if toy else 16}
    opened = recipe | {"batch": batch | {"micro_batch_size": "fit"}, "backend": {"name": "auto"}}
    path = world.everyone.gather(world.is_first and write_recipe(opened, folder / "open"))[0]
    plan = plan_recipe(Path(str(path)), [], Ranks(world.size, "benchmark"))
    data = open_recipe_data(plan.recipe)
    traced_models = TracedModels(data, data.train[0], plenty := _cpus(10**12))

    peaks, loops, search = {}, {}, Search(plan, traced_models, plenty)
    for index, layout in enumerate(layouts(plan, plenty, {}, traced_models.most_samples)):
        chosen = layout.plan.recipe.model_dump(include={"batch", "backend"}, exclude_unset=True)
        peaks[str(layout)] = search.peak(layout).total
        loops[str(layout)] = OurLoop(recipe | chosen, world, folder / f"layout-{index}")
    times = interleave(loops, world, steps=1, rounds=1 if toy else 7)

    figures, least, most = (
        {_short(layout): each for layout, each in times.items()},
        min(peaks.values()),
        max(peaks.values()),
    )
    for name, share in SHARES.items():
        devices = _cpus(int((least + share * (most - least)) / USABLE_SHARE) + 2)
        fitting = [layout for layout, peak in peaks.items() if peak <= devices.room]
        figures[f"{name}: choice"] = times[str(Search(plan, traced_models, devices).best()[0].layout)]
        figures[f"{name}: best"] = min((times[layout] for layout in fitting), key=median)
    return figures


def _short(layout: str) -> str:
    """The keys by their first words."""
    return re.sub(r"\w+\.([a-z]+)\w*=", r"\1=", layout).removeprefix("name=")


def _cpus(memory: int) -> Devices:
    return Devices(are_gpus=False, memory=memory, host_memory=memory, precision="fp32")
