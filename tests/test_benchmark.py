"""The speed benchmark reaches into private modules, so a redesign can break it unnoticed."""

from experiments.speed import __main__ as benchmark


def test_the_memory_update_can_be_timed():
    ratio = next(benchmark.memory_update.measure(rounds=1))
    assert (ratio.work, ratio.unit) == ("Memory update, AlexNet", "s")
    assert min(ratio.ours, ratio.other) > 0
