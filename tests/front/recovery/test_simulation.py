"""The real journal, supervisor, engine loop and scheduler over a fake model, under seeded faults."""

import random
from collections import Counter, deque
from types import SimpleNamespace

import pytest

from relight.engine.block_pool import BlockPool
from relight.engine.loop import EngineLoop
from relight.engine.runner import Runner
from relight.engine.scheduler import Scheduler, SchedulerConfig
from relight.errors import PoisonError, UnavailableError
from relight.front.recovery.incident import Death
from relight.front.recovery.journal import Entry
from relight.front.recovery.quarantine import Quarantine
from relight.front.recovery.supervisor import Supervisor
from relight.front.recovery.watchdog import Activity
from relight.messages import Capacity, Decoding, Precedent, Ready
from tests.support.fake_engine import VOCAB, FakeExecutor, FakeMemory, expected_prompt_scores, expected_tokens

BLOCK = 4
POISON = VOCAB  # as a prompt's first token


class CrashError(BaseException):
    pass


class HangError(BaseException):
    pass


class Engine:
    """One process. It is its own channel."""

    def __init__(self, world, generation):
        self.world, self.generation = world, generation
        self.inbox, self.outbox, self._held = deque(), deque(), []
        self.state, self.loop, self.by_chance = "starting", None, False
        self._ruined = False

    def receive(self, timeout):
        return [self.inbox.popleft() for _ in range(self.world.rng.randint(bool(self.inbox), len(self.inbox)))]

    def hold(self, message):
        self._held.append(message)

    def send(self, message):
        self.world.maybe_fail()
        self.hold(message)
        self.flush()

    def flush(self):
        self.outbox += self._held
        self._held.clear()

    def turn(self):
        world = self.world
        try:
            if self.state == "running":
                self.loop.turn()
            elif self.state == "starting":
                pool = BlockPool(world.blocks, world.memory)
                self._runner = Runner(FakeExecutor(world.memory, pool), BLOCK, adapters=None)
                runner = SimpleNamespace(forward=self._forward, start_sampling=self._sample, followers=None)
                runner.start, runner.sample = self._runner.start, self._runner.sample
                scheduler = Scheduler(world.config, pool)
                self.loop = EngineLoop(self, scheduler, runner, lambda: world.now, overlap=world.overlap)
                capacity = Capacity(BLOCK * world.blocks, world.config.max_sequences, 0, 0, world.blocks)
                self.send(Ready("fake", Precedent(capacity, []), 0, 0, [], []))
                self.state = "running"
        except CrashError:
            self.state = "dead"
        except HangError:
            self.state = "hung"

    def _forward(self, plan):
        self.world.maybe_fail()
        for chunk in plan:
            if chunk.sequence.tokens[0] == POISON and self.world.poison_strikes(chunk):
                if not self.world.late_faults:
                    raise self.world.poison_effect
                self._ruined = True
        self._runner.forward(plan)
        self.world.maybe_fail()

    def _sample(self, plan):
        """Like a GPU's, a late fault shows only when its step is read, after the next has been launched."""
        outputs, ruined = self._runner.start_sampling(plan), self._ruined

        def read():
            if ruined:
                self.world.seen["late faults"] += 1
                raise self.world.poison_effect
            return outputs()

        return read


class Client:
    def __init__(self, name, prompt, decoding):
        self.entry = Entry(name, prompt, decoding, self, name.encode())
        self.tokens, self.scores, self.endings = [], [], []

    def on_output(self, output):
        assert not self.endings
        self.tokens += output.token_ids
        self.scores += output.prompt_scores
        self.endings += [output.finish_reason] * bool(output.finish_reason)

    def on_error(self, error):
        assert not self.endings
        self.endings.append(error)


class World:
    """The supervisor's host."""

    def __init__(self, seed, max_restarts=100):
        rng = self.rng = random.Random(seed)
        self.now, self.started, self.given_up = 0.0, False, None
        self.config = SchedulerConfig(
            rng.randint(1, 6), rng.randint(4, 30), 8, BLOCK, prefix_caching=rng.random() < 0.8
        )
        self.blocks, self.overlap, self.late_faults = 14, seed % 3 > 0, seed % 3 == 2
        self.memory, self.engine, self.late = FakeMemory(BLOCK), None, []
        self.faults_left, self.fault_rate = rng.randint(0, 6), rng.choice([0.01, 0.05, 0.3])
        self.poison_effect, position = rng.choice([CrashError, CrashError, HangError]), rng.randint(1, 9)
        self.poison_strikes = lambda chunk: chunk.end >= position
        self.seen, self._struck_an_investigation = Counter(), False
        self.supervisor = Supervisor(self, lambda: self.now, len, max_restarts, Quarantine(lambda: self.now))

    def maybe_fail(self):
        if not (self.started and self.faults_left and self.rng.random() < self.fault_rate):
            return
        # Chance that strikes twice in one investigation can't be told from poison.
        investigating = bool(self.supervisor._suspects.on_trial())
        if investigating and self._struck_an_investigation:
            return
        self._struck_an_investigation = investigating
        self.engine.by_chance = True
        self.faults_left -= 1
        self.seen[f"fault while {self.engine.state}"] += 1
        raise self.rng.choice([CrashError, CrashError, HangError])

    def launch(self, generation, *, wipe_cache, shrink):
        assert self.engine is None, "two engines would share the pool"
        self.seen["wipes"] += wipe_cache
        self.memory = FakeMemory(BLOCK) if wipe_cache else self.memory
        self.engine = Engine(self, generation)

    def send(self, message):
        self.engine.inbox.append(message)

    def kill(self):
        assert self.engine.state in ("hung", "dead"), "the watchdog fired on a healthy engine"
        self.seen["hangs"] += 1
        self.engine.state = "dead"

    def activity(self):
        return Activity("asleep")

    def can_be_spared(self):
        return False

    def report(self, incident):
        self.seen["incidents"] += 1

    def warn(self, text):
        self.seen["narrowed"] += "not apart" in text

    def on_started(self):
        self.started = True

    def on_given_up(self, error):
        self.given_up = error

    def advance(self):
        rng, engine = self.rng, self.engine
        self.now += 0.01 if engine and (engine.state != "hung" or engine.outbox) else 1
        if engine:
            engine.turn()
            for _ in range(rng.randint(0, 4)):
                if engine.outbox:
                    self.supervisor.on_message(engine.generation, engine.outbox.popleft())
            if engine.state == "dead" and not engine.outbox:
                self._bury(engine)
        if self.late and rng.random() < 0.3:
            self.seen["late messages"] += 1
            self.supervisor.on_message(*self.late.pop(rng.randrange(len(self.late))))
        self.supervisor.tick()

    def _bury(self, engine):
        # What it never got to send turns up later, in any order.
        self.late += [(engine.generation, message) for message in engine._held]
        self.engine = None
        self.supervisor.on_death(
            engine.generation, Death("simulated", killed=engine.by_chance and self.rng.random() < 0.5)
        )

    def settle(self):
        for _ in range(2000):
            if self.supervisor.ready and not self.supervisor.journal.live:
                return
            self.advance()
        raise AssertionError("something is left in the journal")

    def run(self, clients, meddle=True):
        arrivals, supervisor = clients[::-1], self.supervisor
        for _ in range(20_000):
            if self.started and not arrivals and all(client.endings for client in clients):
                return
            self.advance()
            while self.started and arrivals and (not meddle or self.rng.random() < 0.5):
                supervisor.submit(arrivals.pop().entry)
            client, chance = self.rng.choice(clients), self.rng.random()
            if meddle and client not in arrivals and not client.endings:
                if chance < 0.005:
                    client.endings.append("cancelled")
                    supervisor.cancel([client.entry])
                elif chance < 0.02 or client.entry.paused:
                    supervisor.set_paused([client.entry], not client.entry.paused)
        raise AssertionError("some request never ends")


def make_clients(rng, count):
    stem = rng.choices(range(VOCAB), k=16)
    return [
        Client(
            f"request {index}",
            stem[: rng.randint(0, 16)] + rng.choices(range(VOCAB), k=rng.randint(1, 4)),
            Decoding(
                max_tokens=rng.randint(1, 10),
                seed=index,
                stop_token_ids=frozenset(rng.choices(range(VOCAB), k=2)),
                prompt_logprobs=rng.choice([None, None, 0]),
            ),
        )
        for index in range(count)
    ]


def poison_client(name="poison"):
    return Client(name, [POISON, 1, 2], Decoding(max_tokens=40))


def assert_right(client):
    entry = client.entry
    (ending,) = client.endings
    expected = expected_tokens(entry.prompt_ids, entry.decoding)
    assert client.tokens == expected[: len(client.tokens)]
    if ending == "cancelled":
        return
    if entry.request_id == "poison":
        assert isinstance(ending, PoisonError)
    else:
        assert (ending in ("stop", "length"), client.tokens) == (True, expected)
        assert client.scores == (
            expected_prompt_scores(entry.prompt_ids) if entry.decoding.prompt_logprobs == 0 else []
        )


def test_each_request_ends_exactly_once_with_the_right_tokens():
    seen = Counter()
    for seed in range(3000):
        print("seed", seed)
        world = World(seed)
        clients = make_clients(world.rng, world.rng.randint(1, 7))
        for _ in range(world.rng.choice([0, 0, 1, 1, 2])):
            clients.insert(world.rng.randint(0, len(clients)), poison_client())
        world.run(clients)
        for client in clients:
            assert_right(client)
        world.settle()
        seen += world.seen
    for kind in ("fault while starting", "fault while running", "hangs", "wipes", "late messages", "late faults"):
        assert seen[kind] > 100, seen


def calm_world(seed, **options):
    world = World(seed, **options)
    world.faults_left, world.poison_effect = 0, CrashError
    return world


def test_one_culprit_among_64_costs_few_restarts_and_none_of_the_budget():
    for seed in range(20):
        world = calm_world(seed, max_restarts=2)
        world.poison_strikes = lambda chunk: True
        clients = [Client(str(index), [index % VOCAB], Decoding(max_tokens=2)) for index in range(63)]
        clients.insert(world.rng.randint(0, 63), poison_client())
        world.config, world.blocks = SchedulerConfig(64, 256, 64, BLOCK), 200
        world.run(clients, meddle=False)
        for client in clients:
            assert_right(client)
        assert world.seen["incidents"] <= 2 + 6 + 2


def test_a_request_that_gains_a_token_between_its_crashes_is_still_found():
    for seed in range(20):
        world = calm_world(seed)
        world.config = SchedulerConfig(4, 64, 8, BLOCK, prefix_caching=False)
        world.poison_strikes = lambda chunk: chunk.end - chunk.start == 1  # a replayed token is prefilled, and passes
        clients = [*make_clients(world.rng, 3), poison_client()]
        world.run(clients, meddle=False)
        for client in clients:
            assert_right(client)


def test_an_engine_that_always_crashes_spends_the_budget_and_blames_nobody():
    for seed in range(50):
        world = calm_world(seed, max_restarts=5)
        world.run([*make_clients(world.rng, 1)], meddle=False)

        def always_fail():
            raise CrashError

        world.maybe_fail = always_fail
        clients = make_clients(world.rng, 5)
        world.run(clients, meddle=False)
        assert [type(ending) for client in clients for ending in client.endings] == [UnavailableError] * 5
        assert (world.seen["incidents"], type(world.given_up)) == (6, UnavailableError)
        assert world.now >= 0.25 + 0.5 + 1 + 2


@pytest.mark.parametrize("effect", [CrashError, HangError])
def test_poison_whose_client_keeps_leaving_and_resending_is_found(effect):
    for seed in range(50):
        world = calm_world(seed, max_restarts=1)
        world.poison_effect, world.poison_strikes = effect, lambda chunk: True
        world.run(make_clients(world.rng, 1), meddle=False)
        with pytest.raises(PoisonError):
            for _ in range(50):
                world.supervisor.quarantine.check(b"poison")
                world.supervisor.submit((client := poison_client()).entry)
                while not (client.endings or client.entry.cached_tokens is not None):
                    world.advance()
                world.supervisor.cancel([client.entry])
                for _ in range(world.rng.randint(0, 9)):
                    world.advance()
        world.settle()
        assert (world.given_up, world.seen["incidents"] <= 6) == (None, True)


def test_copies_of_a_guilty_request_fail_with_it():
    world = calm_world(0)
    world.poison_strikes = lambda chunk: True
    world.run(clients := [poison_client() for _ in range(8)], meddle=False)
    for client in clients:
        assert_right(client)
    assert world.seen["incidents"] <= 2 + 3 + 2


def test_a_step_that_is_slow_but_ends_is_not_convicted():
    world = calm_world(0)

    def dawdle(chunk):
        for _ in range(48 * (chunk.start == 0)):
            while world.engine.outbox:
                world.supervisor.on_message(world.engine.generation, world.engine.outbox.popleft())
            world.now, world.engine.state = world.now + 0.25, "hung"
            world.supervisor.tick()
            if world.engine.state == "dead":
                return True
            world.engine.state = "running"
        return False

    world.poison_strikes = dawdle
    world.run([client := poison_client("slow")], meddle=False)
    assert_right(client)
    assert world.seen["hangs"] == 3


def test_an_engine_that_cannot_be_killed_is_given_up_on():
    world = calm_world(0)
    world.poison_effect, world.kill = HangError, lambda: None
    world.run([client := poison_client()], meddle=False)
    assert "can't be killed" in str(client.endings[0])
