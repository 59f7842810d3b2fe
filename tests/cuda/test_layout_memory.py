"""The chosen layout's predicted peak against the pretend device's count."""

import pytest

from scripts.benchmarks import layout_memory
from scripts.benchmarks.common import Settings, Skipped


@pytest.mark.slow
def test_the_choice_fits_at_once_and_its_peak_is_predicted_within_a_tenth():
    try:
        figures = layout_memory.measure(Settings(toy=True))
    except Skipped as reason:
        pytest.skip(str(reason))
    ratios = [values[0] for name, values in figures.items() if name.endswith("predicted / counted")]
    assert ratios == pytest.approx([1, 1], abs=0.1)
    assert figures["fit at once"] == [2]
