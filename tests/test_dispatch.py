"""From a call to a launch: hits, misses, staleness, threads and streams."""

import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import planted
import pytest
import torch
from forked_python import forked_python
from support import DEVICE, LOCATION, NORM, ON_GPU, assert_norm, layer_norm_arguments, randn

import tuner
from tuner import ops
from tuner.dispatch.cache import MOST_LAUNCHES, LaunchCache
from tuner.history.history import problem_key
from tuner.storage.database import Database
from tuner.storage.records import Winner

norm = ops.norm_bwd_gamma_beta


def store_winner(db, arguments, **changes):
    """Store a valid instance other than the default, as if it had won."""
    instance = norm.select(*arguments).instance
    instance = NORM.families["tiled"].instance({**instance.config, "split": 3})
    problem = NORM.operation.problem.from_call(*arguments)
    key = problem_key(NORM, problem, DEVICE)
    winner = Winner(
        fingerprint=str(NORM.fingerprint(problem, instance, DEVICE)),
        instance=instance.name,
        time_us=1.0,
        spread_us=0.0,
        **dict.fromkeys(("default_us", "torch_us", "ceiling_bytes_per_s")),
    )
    database = Database(str(db))
    database.begin([key])
    database.store_winner(key, winner)
    with sqlite3.connect(db) as connection:
        for column, value in changes.items():
            connection.execute(f"update {'problems' if hasattr(key, column) else 'winners'} set {column} = ?", [value])
    return instance


@pytest.fixture
def planned(monkeypatch):
    """The instances that were planned, in order."""
    instances, plan = [], NORM.plan
    monkeypatch.setattr(NORM, "plan", lambda p, i, d: instances.append(i) or plan(p, i, d))
    return instances


def test_a_miss_runs_the_default_and_writes_nothing(db):
    arguments = layer_norm_arguments()
    selection = norm.select(*arguments)
    assert (selection.source, selection.stale) == ("default", False)
    assert selection.instance in norm.supported(*arguments)
    assert_norm(norm(*arguments), *arguments)
    assert list(db.parent.iterdir()) == []


def test_a_hit_runs_the_winner_and_then_needs_no_database(db, planned):
    arguments = layer_norm_arguments()
    winner = store_winner(db, arguments)
    planned.clear()
    assert_norm(norm(*arguments), *arguments)
    db.write_text("no longer a database")
    fresh = layer_norm_arguments()
    assert_norm(norm(*fresh), *fresh)
    assert set(planned) == {winner}


def test_dtype_strides_and_alignment_are_part_of_the_key(db):
    dy, x, mean, inv_std, dims = arguments = layer_norm_arguments()
    store_winner(db, arguments)
    assert norm.select(dy, x, mean.expand(24, 32), inv_std, [-2]).source == "tuned"
    norm(*arguments)
    for other in (x.half(), x.t().contiguous().t(), randn(24 * 32 + 1)[1:].view(24, 32)):
        assert norm.select(dy, other, mean, inv_std, dims).source == "default"
        assert_norm(norm(dy, other, mean, inv_std, dims), dy, other, mean, inv_std, dims)


@pytest.mark.parametrize(
    ("changes", "source", "stale", "words"),
    [
        ({}, "tuned", False, "it won"),
        ({"toolchain": "triton 0.1"}, "tuned", True, "triton 0.1"),
        ({"fingerprint": "edited"}, "default", False, "source"),
        ({"device": "another GPU"}, "default", False, "no winner"),
        ({"instance": "tiled:block=__import__('os')"}, "default", False, "no longer a valid"),
    ],
)
def test_what_a_stored_entry_is_worth(db, changes, source, stale, words):
    arguments = layer_norm_arguments()
    store_winner(db, arguments, **changes)
    selection = norm.select(*arguments)
    assert (selection.source, selection.stale) == (source, stale)
    assert words in selection.reason
    tuner.configure(on_miss="error")
    if source == "tuned":
        assert_norm(norm(*arguments), *arguments)
    else:
        with pytest.raises(tuner.NotTunedError, match="24x32 fp32"):
            norm(*arguments)


def test_a_stored_winner_that_the_rules_refuse_is_not_run(db):
    arguments = layer_norm_arguments()
    name = norm.select(*arguments).instance.name.replace("x_width=4", "x_width=8")
    store_winner(db, arguments, instance=name)
    assert norm.select(*arguments).source == "default"


def test_a_read_only_database_serves_hits_and_refuses_tuning(db, tmp_path_factory):
    arguments = layer_norm_arguments()
    winner = store_winner(db, arguments)
    assert norm.select(*arguments).instance == winner  # all is imported before the user changes
    before = db.read_bytes()
    db.chmod(0o444)
    root = os.geteuid() == 0  # which no permission stops
    for folder in (db.parent, *(each for each in db.parents if root and "pytest" in str(each))):
        folder.chmod(0o555)
    try:
        os.seteuid(65534 if root else os.geteuid())
        assert norm.select(*arguments).instance == winner
        with pytest.raises(tuner.DatabaseError, match="readonly"):
            Database(str(db)).begin([Database(str(db)).winners()[0][0]])
    finally:
        os.seteuid(os.getuid())
        db.parent.chmod(0o755)
    assert db.read_bytes() == before


def test_on_miss_tune_tunes_once(monkeypatch):
    monkeypatch.setenv("TUNER_ON_MISS", "tune")
    function, arguments = planted.dispatcher("half_written", "none"), layer_norm_arguments()
    assert_norm(function(*arguments), *arguments)
    assert function.select(*arguments).source == "tuned"


def test_a_bad_setting_is_named(monkeypatch):
    with pytest.raises(tuner.ArgumentError, match="on_miss"):
        tuner.configure(on_miss="guess")
    monkeypatch.setenv("TUNER_ON_MISS", "guess")
    with pytest.raises(tuner.ArgumentError, match="TUNER_ON_MISS"):
        norm(*layer_norm_arguments())


def test_an_instance_is_forced_by_object_or_name_and_refused_with_the_rules_sentence(planned):
    arguments = layer_norm_arguments(8, 512, torch.bfloat16)
    default = norm.select(*arguments).instance
    narrow = dict.fromkeys(("dy_width", "dgamma_width", "dbeta_width"), 1)
    wide = NORM.families["tiled"].instance({**default.config, **narrow, "m_slice": 8, "x_width": 8})
    for forced in (wide, wide.name):
        assert_norm(norm(*arguments, instance=forced), *arguments)
    assert planned == [wide, wide]
    with pytest.raises(ValueError, match=r"^x: vector width 8 needs a length divisible by 8 along dim 1, got 511$"):
        norm(*layer_norm_arguments(8, 511, torch.bfloat16), instance=wide)
    for name in ("tiles:block=64", "tiled:block=64", wide.name + ",x=1", wide.name.replace("=128", "=7"), 3, []):
        with pytest.raises(tuner.ArgumentError, match=r"^instance:"):
            norm(*arguments, instance=name)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("dy", lambda dy: dy[1:]),
        ("dy", lambda dy: dy.long()),
        ("dy", lambda dy: dy.to_sparse()),
        ("dy", lambda dy: dy.tolist()),
        ("x", lambda x: x.double()),
        ("x", lambda x: x.flatten()),
        ("x", lambda x: torch.complex(x, x).conj().imag),
        ("mean", lambda mean: mean[:5]),
        ("mean", lambda mean: mean.to("meta")),
        ("inv_std", lambda inv_std: inv_std[None]),
        ("inv_std", lambda inv_std: None),
        ("dims", lambda dims: (2,)),
        ("dims", lambda dims: (0, -2)),
        ("dims", lambda dims: ()),
        ("dims", lambda dims: {0: 1}),
        ("out_dtype", lambda dtype: torch.int8),
        pytest.param("mean", lambda mean: mean.cpu(), marks=pytest.mark.gpu),
    ],
)
def test_a_wrong_argument_is_named(name, spoil):
    named = dict(zip(("dy", "x", "mean", "inv_std", "dims"), layer_norm_arguments(), strict=True), out_dtype=None)
    named[name] = spoil(named[name])
    for function in (norm, norm.supported, norm.select, norm.tune):
        with pytest.raises(tuner.ArgumentError, match=f"^{name}:"):
            function(**named)


def test_keywords_in_any_order():
    dy, x, mean, inv_std, dims = arguments = layer_norm_arguments()
    for _ in range(2):
        assert_norm(norm(inv_std=inv_std, dims=dims, x=x, mean=mean, dy=dy), *arguments)
        assert_norm(norm(mean=mean, dims=dims, dy=dy, inv_std=inv_std, x=x), *arguments)


def test_the_cache_is_bounded():
    cache = LaunchCache("any")
    for key in range(MOST_LAUNCHES + 2):
        cache.keep(key, key, None)
    assert list(cache.launches) == list(range(2, MOST_LAUNCHES + 2))


def test_a_backward_pass_raises_and_does_not_drop_gradients():
    dy, x, *others = layer_norm_arguments()
    outputs = norm(dy, x.requires_grad_(), *others)
    assert_norm(outputs, dy, x, *others)
    with pytest.raises(NotImplementedError, match="norm_bwd_gamma_beta"):
        (outputs[0].sum() + x.sum()).backward()


def test_threads_on_their_own_streams_share_a_split_instance(db):
    shape = (2400, 512) if ON_GPU else (24, 32)
    store_winner(db, layer_norm_arguments(*shape))

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream() if ON_GPU else None):
            arguments = layer_norm_arguments(*shape)
            results = [norm(*arguments) for _ in range(200 if ON_GPU else 1)]
            assert_norm(results[0], *arguments)
            assert all(torch.equal(a, b) for each in results for a, b in zip(each, results[0], strict=True))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_cpu_tensors_run_torch_and_dispatch_loads_no_search_library():
    script = """
import sys, torch, support
from tuner import ops
arguments = [each.cpu() if torch.is_tensor(each) else each for each in support.layer_norm_arguments()]
support.assert_norm(ops.norm_bwd_gamma_beta(*arguments), *arguments)
print(ops.norm_bwd_gamma_beta.select(*arguments).instance, *ops.norm_bwd_gamma_beta.supported(*arguments))
print(*{"optuna", "pandas", "sklearn"} & set(sys.modules))
"""
    assert forked_python("-c", script, TRITON_INTERPRET="0", TUNER_ON_MISS="error")[0].split() == ["torch", "torch"]


@pytest.mark.gpu
def test_a_miss_does_not_synchronise_and_can_be_captured():
    arguments = layer_norm_arguments(3001, 776)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # a synchronisation would end the capture with an error
        outputs = norm(*arguments)
    for _ in range(3):
        arguments[0].normal_()
        graph.replay()
        assert_norm(outputs, *arguments)


@pytest.mark.gpu
def test_a_call_waits_for_the_kernel_before_it():
    dy, x, mean, inv_std, dims = layer_norm_arguments(4096, 1024)
    totals = [norm(dy.fill_(value), x, mean, inv_std, dims)[1] for value in range(200)]
    assert all(bool((total == 4096 * value).all()) for value, total in enumerate(totals))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current_one():
    *tensors, dims = layer_norm_arguments(2400, 512)
    for index in (0, 1, 0):
        moved = [tensor.to(f"cuda:{index}") for tensor in tensors]
        assert_norm(norm(*moved, dims), *moved, dims)
    assert torch.cuda.current_device() == LOCATION.index
