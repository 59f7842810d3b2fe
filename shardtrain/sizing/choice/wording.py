"""A choice and its reasons, in words."""

from collections.abc import Sequence

from shardtrain.config.problems import counted
from shardtrain.sizing.choice.search import Option, Search
from shardtrain.sizing.choice.shortages import Shortage
from shardtrain.sizing.devices import USABLE_SHARE, Devices
from shardtrain.sizing.peak import Peak
from shardtrain.sizing.traced_models import TracedModels
from shardtrain.terminal import format_bytes


def describe_peak(peak: Peak, devices: Devices) -> str:
    kind = "a peak of" if peak.activations else "activations aside,"
    host = f", and {format_bytes(peak.offloaded)} on the host" if peak.offloaded else ""
    return f"{kind} about {format_bytes(peak.total)} of a rank's {format_bytes(devices.memory)}{host}"


def quantizing_advice(option: Option | None, devices: Devices) -> list[str]:
    """It is never chosen, since it trains another model."""
    if option is None:
        return []
    return [f"model.quantize=nf4 would fit, and changes the result: {describe_peak(option.peak, devices)}"]


def describe_shortage(shortage: Shortage) -> str:
    return f"Rank {shortage.rank} ran out of memory with {' '.join(shortage.overrides) or 'this layout'}"


def reason(
    option: Option,
    search: Search,
    traced_models: TracedModels,
    devices: Devices,
    shortages: Sequence[Shortage] = (),
) -> list[str]:
    if not option.peak.fits(devices):
        lines = [f"by the estimates none fits in {USABLE_SHARE:.0%} of that, and this is the leanest"]
    elif shortages:
        lines = [f"leaner than what ran out of memory ({counted(len(shortages), 'layout')})"]
    elif option.layout is search.quickest:
        lines = ["the quickest of those that the recipe leaves open"]
    else:
        needed = format_bytes(search.peak(search.quickest).total)
        lines = ["the quickest that fits", f"quicker, but too large at {needed}: {search.quickest}"]
    if not search.is_traced:
        lines.append(f"activations are unknown: {traced_models.why_untraced}")
    return lines
