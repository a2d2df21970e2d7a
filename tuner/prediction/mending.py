"""Fitting another problem's config to this one's rules, without finding the whole valid set."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

from tuner.core.device import Device
from tuner.core.family import Config, Instance, Rule
from tuner.core.operation import Target
from tuner.core.problem import Problem

# Of a binary's parameters, and of those whose values are names, such as an axis. After more, it is another kernel.
_MOST_CHANGES, _MOST_NAMED = 2, 1


class _Watched(Mapping[str, Any]):
    def __init__(self, config: Config) -> None:
        self._config = config
        self.reads: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        value = self.reads[name] = self._config[name]
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._config)

    def __len__(self) -> int:
        return len(self._config)


class Verdict(NamedTuple):
    rule: Rule
    reads: dict[str, Any]  # in the order that the rule read them
    refuses: bool


class Judge:
    """A family's rules and preferences for one problem. Each is asked once for the values that it reads."""

    def __init__(self, target: Target, family: str, problem: Problem, device: Device) -> None:
        self._family, self._where = target.families[family], (problem, device)
        self._rules: list[tuple[Rule, list[Verdict]]] = [(rule, []) for rule in target.rules(family)]
        self._preferences: list[tuple[Rule, list[Verdict]]] = [(rule, []) for rule in self._family.preferences]

    @cached_property
    def default(self) -> Instance:
        return self._family.instance(self._family.default(*self._where))

    def allows(self, config: Config) -> bool:
        return not any(verdict.refuses for verdict in self._verdicts(self._rules, config))

    def mend(self, config: Config, run_time: Collection[str]) -> Config | None:
        """The config, in which what a rule objects to has the default's value. None if that does not help.

        Preferences count too, as far as the binary decides them: no trial has told what lies outside them.
        """
        config = dict(config)
        changed: list[Any] = []
        while len(changed) <= _MOST_CHANGES and sum(not isinstance(value, Real) for value in changed) <= _MOST_NAMED:
            wishes = (
                each for each in self._verdicts(self._preferences, config) if each.reads.keys().isdisjoint(run_time)
            )
            objection = next(
                (each for each in chain(self._verdicts(self._rules, config), wishes) if each.refuses), None
            )
            if objection is None:
                return config
            # A rule tends to stop reading at what it refuses. A run-time value is changed first, since that is free.
            suspects = [name for name in reversed(objection.reads) if config[name] != self.default.config[name]]
            if not suspects:
                return None
            name = min(suspects, key=lambda name: name not in run_time)
            config[name] = self.default.config[name]
            changed += [config[name]] * (name not in run_time)
        return None

    def varying(self, config: Config, names: Collection[str]) -> Callable[[Config], bool]:
        """A test for configs that differ from this valid one in `names` alone, by the rules that read those."""
        verdicts = self._verdicts([*self._rules, *self._preferences], config)
        checks = [verdict.rule.check for verdict in verdicts if not verdict.reads.keys().isdisjoint(names)]
        problem, device = self._where
        return lambda variant: not any(check(problem, variant, device) for check in checks)

    def _verdicts(self, rules: Sequence[tuple[Rule, list[Verdict]]], config: Config) -> Iterator[Verdict]:
        items, (problem, device) = config.items(), self._where
        for rule, earlier in rules:
            for verdict in earlier:
                if verdict.reads.items() <= items:
                    break
            else:
                watched = _Watched(config)
                verdict = Verdict(rule, watched.reads, bool(rule.check(problem, watched, device)))
                earlier.append(verdict)
            yield verdict
