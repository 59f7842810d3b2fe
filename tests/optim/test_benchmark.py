import pytest


def test_the_step_benchmark_times_every_contender_at_toy_size():
    pytest.importorskip("pytorch_optimizer")
    from scripts.benchmarks.optimizer_steps import TOY, measure

    seconds = measure(toy=True)
    assert {"shampoo", "soap", "demo"} < seconds.keys()
    assert all(len(rounds) == TOY.rounds and min(rounds) > 0 for rounds in seconds.values())
