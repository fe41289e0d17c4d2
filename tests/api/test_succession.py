"""Which model answers while entries change. The models are stand-ins that only have a state."""

import random
from dataclasses import dataclass

from octavo_api.succession import Succession


@dataclass(eq=False)
class Model:
    name: str
    engines: str
    is_ready: bool = False
    is_asleep: bool = False
    failure: str | None = None

    @property
    def names(self):
        return [self.name]

    @property
    def can_serve(self):
        return self.is_ready or self.is_asleep


def serving(*models):
    succession = Succession()
    for model in models:
        model.is_ready = True
    succession.change(list(models))
    return succession


def routed(succession):
    succession.settle()
    return succession.routed()


def test_a_predecessor_outlasts_a_restart_of_its_replica_while_its_successor_has_never_worked():
    for name in ("a", "renamed"):
        old, new = Model("a", "e1"), Model(name, "e1")
        succession = serving(old)
        old.is_ready = False
        succession.change([new])
        assert routed(succession) == [new]
        old.is_ready, new.failure = True, "no tokenizer"
        assert routed(succession) == [old]
        new.is_ready, new.failure = True, None
        assert routed(succession) == succession.needed == [new]
        assert succession.is_replaced(old)


def test_after_two_changes_that_never_worked_the_first_model_still_answers():
    old, last = Model("a", "e1"), Model("c", "e1")
    succession = serving(old)
    succession.change([Model("b", "e1")])
    succession.change([last])
    assert (routed(succession), succession.needed) == ([old], [last, old])
    succession.change([old])
    assert succession.needed == [old]


def test_a_stalled_rename_keeps_its_predecessor_when_it_gets_other_engines():
    old = Model("a", "e1")
    succession = serving(old)
    succession.change([Model("b", "e1")])
    succession.change([Model("b", "e2")])
    assert routed(succession) == [old]


def test_a_successor_that_has_scaled_to_zero_takes_over_once_the_old_replica_has_gone():
    old, new = Model("a", "e1"), Model("a", "e1", is_asleep=True)
    succession = serving(old)
    succession.change([new])
    assert routed(succession) == [old]
    old.is_ready, old.is_asleep = False, True
    assert routed(succession) == succession.needed == [new]


def test_an_alias_follows_the_file_while_a_rename_stalls():
    removed, old, new = Model("a", "e1"), Model("b", "e2"), Model("b2", "e2")
    succession = serving(removed, old)
    succession.change([new])
    assert not succession.is_replaced(removed)
    given = {"chat": {"b2": 1}, "b": {"b2": 1}}
    assert succession.aliases(given) == {"chat": {"b": 1}}
    assert succession.aliases({}, earlier=["chat", "b2"]) == {"b2": {"b": 1}}
    new.is_ready = True
    assert succession.aliases(given, earlier=["b2"]) == given


def test_whatever_the_changes_a_name_has_one_model_and_every_alias_leads_to_one():
    chance, succession = random.Random(0), Succession()
    for _ in range(2000):
        if chance.random() < 0.4 or not succession.wanted:
            usable = {(model.name, model.engines): model for model in succession.needed if chance.random() < 0.7}
            entries = [(name, chance.choice("xyz")) for name in chance.sample("abcd", chance.randint(1, 3))]
            succession.change([usable.get(entry) or Model(*entry) for entry in entries])
        model = chance.choice(succession.needed)
        model.is_ready, model.failure = chance.choice([(True, None), (False, None), (False, "broken")])
        names = [model.name for model in routed(succession)]
        assert len(set(names)) == len(succession.wanted)
        weights = {model.name: 1 for model in succession.wanted}
        assert succession.aliases({"chat": weights}) == {"chat": dict.fromkeys(names, 1)}
