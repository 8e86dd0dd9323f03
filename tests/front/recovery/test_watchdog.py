import pytest

from relight.front.recovery.watchdog import Activity, Watchdog

TICK = 0.25
BUSY, STARVED = Activity("runnable", TICK), Activity("runnable", TICK / 100)


class Bench:
    def __init__(self):
        self.now, self.activity = 0.0, BUSY
        self.watchdog = Watchdog(lambda: self.now, lambda: self.activity)
        self.step(10, 0.02)

    def step(self, size, seconds):
        self.watchdog.expect_step(size)
        self.now += seconds
        return self.watchdog.step_done(seconds)

    def seconds_until_it_fires(self, size, activity, tick=TICK):
        self.watchdog.expect_step(size)
        self.activity, started = activity, self.now
        while not self.watchdog.check():
            self.now += tick
        return self.now - started


@pytest.mark.parametrize("activity", [BUSY, Activity("asleep"), Activity("stopped")])
def test_a_hang_in_a_decode_step_is_found_in_seconds(activity):
    assert 4 < Bench().seconds_until_it_fires(10, activity) < 6


def test_the_deadline_grows_with_the_step_but_a_stopped_engine_is_found_as_fast():
    assert Bench().seconds_until_it_fires(10_000, BUSY) > 200
    assert Bench().seconds_until_it_fires(10_000, Activity("stopped")) < 6


def test_time_that_the_engine_could_not_use_does_not_count():
    assert Bench().seconds_until_it_fires(10, STARVED) > 400
    assert Bench().seconds_until_it_fires(10, Activity("disk")) > 40
    assert Bench().seconds_until_it_fires(10, Activity("asleep"), tick=3600) > 4 * 3600


def test_patience_doubles_until_a_step_completes():
    bench = Bench()
    first, second = (bench.seconds_until_it_fires(10, BUSY) for _ in range(2))
    bench.step(10, 0.02)
    assert second > first + 4
    assert bench.seconds_until_it_fires(10, BUSY) == pytest.approx(first)


def test_a_gradual_slowdown_is_reported_once_and_does_not_become_the_baseline():
    bench = Bench()
    warnings = [bench.step(10, 0.02 * 1.005**count) for count in range(1000)]
    assert sum(map(bool, warnings)) == 1
    assert bench.seconds_until_it_fires(10, BUSY) < 6


def test_a_passing_slowdown_or_a_suspend_is_not_reported():
    bench = Bench()
    assert not any(bench.step(10, seconds) for seconds in [1] * 20 + [0.02] + [1] * 20 + [0.02, 3600, 0.02])
