"""Names, spaces and problem keys."""

import itertools
import random

import pytest
import torch
from support import DEVICE, LOCATION, NORM, problem

import tuner
from tuner.core.problem import key_text
from tuner.core.space import Space, ValidInstances
from tuner.targets.operation.target import OperationTarget

SMALL = problem(NORM, shape="8x8")


def target(**fields):
    family = tuner.Family(name="f", default=lambda *_: {"a": 1, "b": 1, "c": "x"}, plan=print, **fields)
    return OperationTarget(tuner.Operation(name="op", problem=type(SMALL), reference=print, families=[family]))


def rule(name, passes):
    return tuner.Rule(name=name, check=lambda problem, config, device: None if passes(config) else f"{name} refuses")


def test_a_space_is_what_trying_every_combination_finds():
    parameters = {"a": range(1, 7), "b": range(1, 5), "c": "xyz", "free": (False, True)}
    rules = [
        rule("even", lambda config: config["a"] % 2 == 0),
        rule("relies_on_even", lambda config: config["b"] <= 4 // (config["a"] % 2 == 0) - 1),
        rule("sometimes_reads_c", lambda config: config["a"] < 6 or config.get("c") == "x"),
    ]
    each = target(parameters=parameters, rules=rules)
    everything = [
        each.families["f"].instance(dict(zip(parameters, values, strict=True)))
        for values in itertools.product(*parameters.values())
    ]
    expected = {instance for instance in everything if not each.refusal(SMALL, instance, DEVICE)}
    valid = ValidInstances(each, SMALL, DEVICE)
    assert set(valid) == expected and len(valid) == len(expected) == 42
    assert list(valid) == valid[:] == [valid[at - len(valid)] for at in range(len(valid))]
    assert {instance for instance in everything if instance in valid} == expected
    assert [refused.count for refused in Space(each, "f", SMALL, DEVICE).refused] == [0, 72, 18, 12]
    with pytest.raises(IndexError):
        valid[len(valid)]


def test_a_preference_narrows_the_search_unless_it_would_leave_nothing():
    preferences = [rule("none", lambda config: config["a"] > 9), rule("large", lambda config: config["a"] > 2)]
    space = Space(target(parameters={"a": (1, 2, 3, 4)}, preferences=preferences), "f", SMALL, DEVICE)
    space.narrow(least=3)
    assert space.size == 4
    space.narrow()
    assert [instance.name for instance in space] == ["f:a=3", "f:a=4"]


def test_names_round_trip_and_outlive_a_new_parameter():
    for instance in random.Random(0).sample(ValidInstances(NORM, SMALL, DEVICE), 50):
        assert NORM.resolve(instance.name) == instance
    grown = target(parameters={"a": (1, 2), "stages": (1, 3)}, implied={"stages": 1})
    assert grown.resolve("f:a=2").name == "f:a=2,stages=1"
    assert grown.resolve("f:stages=3,a=1").name == "f:a=1,stages=3"


@pytest.mark.parametrize("parameters", [{"a": ()}, {"a": (1, "1")}, {"a": ((1, 2),)}, {"a b": (1,)}])
def test_parameters_that_cannot_be_named_are_refused(parameters):
    with pytest.raises(tuner.ArgumentError, match="family f"):
        target(parameters=parameters)


def test_flags_give_the_key_of_the_call_and_that_key_is_stable():
    x, stats = torch.empty(8, 4, dtype=torch.bfloat16), torch.empty(8, 1)
    called = type(SMALL).from_call(x, x, stats, stats, -2)
    assert called == problem(NORM, shape="8x4", dtype="bf16")
    # Stored entries depend on this text.
    assert key_text(called) == (
        '{"dims":[0],"dy":{"dtype":"bf16","shape":[8,4],"strides":[4,1]},'
        '"inv_std":{"dtype":"fp32","shape":[8,4],"strides":[1,0]},'
        '"mean":{"dtype":"fp32","shape":[8,4],"strides":[1,0]},"out_dtype":"bf16",'
        '"x":{"dtype":"bf16","shape":[8,4],"strides":[4,1]}}'
    )


def test_a_problem_makes_inputs_that_describe_as_itself():
    storage = torch.empty(999, dtype=torch.float16, device=LOCATION)
    dy, x = storage[2:].as_strided((5, 6), (1, 8)), storage[1:].as_strided((5, 6), (0, 2))
    original = type(SMALL).from_call(dy, x, storage[4:10], storage[0], (1,))
    inputs = original.make_inputs(LOCATION)
    assert type(SMALL).from_call(**inputs, dims=1) == original
    assert all(tensor.isfinite().all() for tensor in inputs.values())
    assert original.min_bytes == 2 * (30 + 6 + 6 + 1 + 2 * 5)


def test_every_public_name_resolves():
    for module in (tuner, tuner.ops, tuner.language):
        assert all(getattr(module, name) is not None for name in module.__all__)
