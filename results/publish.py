"""Write the manual's figures and the README's chart from the files beside this one: `python results/publish.py`.

In a page, the function of that name fills the place between `<!-- NAME -->` and `<!-- end -->`.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

import pandas as pd
from chart import Bar, bar_chart

from tuner.bench.figures import overview, read_figures

HERE = Path(__file__).parent
ROOT = HERE.parent


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(HERE / f"{name}.csv")


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headings, ["---"] * len(headings), *rows))


def timed() -> dict[str, pd.DataFrame]:
    return dict(list(pd.DataFrame(overview(read_figures(HERE / "h100.csv"))).groupby("operation", sort=False)))


def searched(part: str, measure: str, operation: str | None = None) -> pd.Series:
    rows = read("search").query("part == @part and measure == @measure")
    return rows.value if operation is None else rows.value[rows.operation == operation]


def beside_triton(start: str, version: float = 3.6) -> pd.DataFrame:
    rows = read("autotune").query("triton == @version")
    return rows[rows.measure.str.match(start)].set_index("case")


def long_list(version: float = 3.6) -> tuple[str, pd.DataFrame, pd.Series]:
    """How many configs it has, the seconds of tuning it, and our winners' times over the best."""
    count, winners = beside_triton("configs", version).ours.item(), beside_triton("winner", version)
    return f"{count:,.0f} configs", beside_triton("seconds for all", version), winners.ours / winners.peer


def normalizations() -> pd.DataFrame:
    rows = read("normalization")
    return rows.assign(speedup=rows[["eager", "compiled"]].min(axis=1) / rows.tuner, over_liger=rows.liger / rows.tuner)


def speedups() -> dict[str, pd.Series]:
    """Of each operation's problems, over the faster of eager and compiled torch."""
    norms = normalizations().groupby(["operation", "passes"], sort=False).speedup
    found = {f"{name}, {passes}": own for (name, passes), own in norms}
    return found | {name: own.speedup_over_peers for name, own in timed().items()}


def optimized(part: str, measure: str) -> pd.DataFrame:
    rows = read("optimize").query("part == @part")
    return rows[rows.measure.str.startswith(measure)].set_index("case")


def step_gains(part: str) -> pd.Series:
    times = optimized(part, "all kernels")
    return times.before / times.after


def program_headline() -> str:
    gains, seconds, rates = (
        step_gains("steps"),
        optimized("steps", "seconds"),
        optimized("decoder", "tokens per second"),
    )
    served = (rates.after / rates.before)[rates.measure == "tokens per second"]
    return f"""\
On an H200, five steps of those projects' published kernels gain {geometric_mean(gains):.2f}x on average \
({gains.min():.2f}x to {gains.max():.2f}x), for {(seconds.after - seconds.before).item():.0f} s of tuning.
A decoder that is built from vLLM's kernels serves {served["eager"]:.2f}x as many tokens a second, \
and {served["graphs"]:.2f}x with CUDA graphs."""


def mean_and_range(ratios: pd.Series) -> str:
    return f"{geometric_mean(ratios):.2f}x ({ratios.min():.2f}x to {ratios.max():.2f}x)"


def programs() -> str:
    titles = {"steps": "five steps", "others": "five further ones", "attention": "five calls of vLLM's attention"}
    rows = [
        (
            *(title, mean_and_range(step_gains(part))),
            f"{optimized(part, 'seconds').eval('after - before').item():.0f} s",
            f"{optimized(part, 'difference').after.max():.0e}",
        )
        for part, title in titles.items()
    ]
    return table(["program", "gain", "tuning", "difference"], rows)


def decoder() -> str:
    rates, shares = optimized("decoder", "tokens per second"), optimized("decoder", "share")
    served, profiled = (rates[(rates.measure == "tokens per second") == wanted] for wanted in (True, False))
    names = {"eager": "eager", "graphs": "decode in CUDA graphs"}
    rows = [
        (names[str(mode)], f"{row.before:,.0f}", f"{row.after:,.0f}", f"{row.after / row.before:.2f}x")
        for mode, row in served.iterrows()
    ]
    return f"""\
{table(["tokens a second", "before", "after", "gain"], rows)}

With graphs, `tuner profile` slows it by {(profiled.before / profiled.after).item() - 1:.1%}, and each kernel's share \
is within {100 * (shares.after - shares.before).abs().max():.1f} points of that by torch's profiler."""


def headline() -> str:
    configs, seconds, winners = long_list()
    four, host = beside_triton("seconds for 4 configs$").iloc[0], beside_triton("host.*autotune").loc["matmul"]
    rows = [
        (
            f"tuning five shapes, {configs}",
            f"{seconds.ours.sum():.1f} s",
            f"{round(seconds.peer.sum(), -1):,.0f} s, estimated",
        ),
        ("tuning a first shape, 4 configs", f"{four.ours:.1f} s", f"{four.peer:.1f} s"),
        ("the host's time for each later call", f"{host.ours:.1f} µs", f"{host.peer:.1f} µs"),
    ]
    return f"""\
{table(["[a matmul](examples/matmul.py) on an H100", "`tuner.autotune`", "`triton.autotune`"], rows)}

The configs that it picks from the long list are within {geometric_mean(winners) - 1:.1%} of the best on average."""


def built_in() -> str:
    steps = read("training").query("precision == 'bf16'")
    listed = ", ".join(f"{row.model} by {row.speed_up:.2f}x" for row in steps.itertuples())
    vae = read("vae").iloc[0]
    return f"""\
`tuner.nn.convert(model)` speeds up Stable Diffusion's VAE decoder by {vae.torch_ms / vae.tuner_ms:.1f}x over eager \
torch, and the training steps of {listed}."""


def operations() -> str:
    norms = normalizations().groupby(["operation", "passes"], sort=False)
    rows = [
        (
            *(f"`{name}`, {passes}", len(own), mean_and_range(own.speedup), ""),
            f"{geometric_mean(own.over_liger):.2f}x" if own.liger.notna().all() else "",
        )
        for (name, passes), own in norms
    ]
    rows += [
        (f"`{name}`", len(own), mean_and_range(own.speedup_over_peers), f"{own.share_of_ceiling.median():.0%}", "")
        for name, own in timed().items()
    ]
    rate = {each.problem: each.value / 1e3 for each in read_figures(HERE / "h100.csv") if not each.operation}
    closing = """\
The ceilings are {read:.2f} TB/s for a read, {copy:.2f} TB/s for a copy, {fp32:.0f} T fp32 \
instructions/s and {bf16:.0f} TFLOP/s in bf16."""
    headings = "operation", "shapes", "speed-up", "median share of the ceiling", "over liger"
    return f"{table(headings, rows)}\n\n{closing.format(**rate)}"


def pair(rows: pd.DataFrame | pd.Series, unit: str, digits: int) -> str:
    ours, theirs = rows.ours.mean(), rows.peer.mean()
    return f"{ours:,.{digits}f} and {theirs:,.{digits}f} {unit} ({ours / theirs:.2f}x)"


def decorator() -> str:
    def column(version: float) -> dict[str, str]:
        four, host = (beside_triton(each, version) for each in ("seconds for 4 configs$", "host.*autotune"))
        (configs, seconds, winners), hit = long_list(version), beside_triton("seconds for a first hit", version)
        return {
            "first key, 4 configs": pair(four[:1], "s", 2),
            "the same, if CUDA starts before `import tuner`": pair(beside_triton(".*CUDA", version), "s", 2),
            "each further key, 4 configs": pair(four[1:], "s", 2),
            "first key, 32 configs": pair(beside_triton("seconds for 32", version), "s", 2),
            f"five keys, {configs}": f"{seconds.ours.sum():.1f} and {round(seconds.peer.sum(), -1):,.0f} s "
            f"({seconds.peer.sum() / seconds.ours.sum():.0f} times faster)",
            "how far those keys' configs are from the best: mean, worst": f"{geometric_mean(winners) - 1:.1%}, "
            f"{winners.max() - 1:.1%}",
            "host time of a hit, a vector sum": pair(host.loc[["add"]], "µs", 1),
            "host time of a hit, the matmul": pair(host.loc[["matmul"]], "µs", 1),
            "what we add to a process whose first call is a hit": f"{(hit.ours - hit.peer).item():.2f} s",
            "first shape of `ops.norm_bwd_gamma_beta`": f"{beside_triton('.*operation', version).ours.item():.1f} s",
        }

    columns = {f"Triton {version}": column(version) for version in read("autotune").triton.unique()}
    return table(["ours and `triton.autotune`", *columns], pd.DataFrame(columns).itertuples())


def packages() -> str:
    rows = [
        (
            *(f"{package} {version}", own.case.nunique(), len(own[["case", "kernel"]].dropna().drop_duplicates())),
            *(own.refused.sum(), f"{own.largest_relative_rms_difference.max():.0e}".replace("0e+00", "0")),
        )
        for (package, version), own in read("packages").groupby(["package", "version"], sort=False)
    ]
    return table(["package", "cases", "kernels tuned", "configs refused", "difference"], rows)


def large_rows() -> str:
    rows = [
        (str(measure).rpartition(", ")[2], pair(own[:1], "s", 2), pair(own[1:], "s", 2))
        for measure, own in read("large_rows").groupby("measure", sort=False)
    ]
    return table(["ours and `triton.autotune`", "first key", "each further key"], rows)


def serving() -> dict[str, float]:
    return dict(read("serving").set_index("measure").value)


def lengths() -> str:
    found = serving()
    rows = [
        (
            *(text, f"{found[f'{name}: tunings']:.0f}", f"{found[f'{name}: seconds in all']:.1f} s"),
            *(f"{found[name + measure]:.3f}" for measure in (": time over each's", ": at worst")),
        )
        for name, text in (("buckets", "buckets"), ("reuse", "`TUNER_ON_MISS=reuse`"))
    ]
    closing = """\
`tuner.warmup` on the recording takes {warmup} s from an empty compile cache. The 200 calls then cause {compiles:.0f} \
compiles and {tunings:.0f} tunings, and the longest takes {longest:.1f} ms.""".format(
        warmup=round(found["warmup: seconds"], 1),
        longest=found["after warmup: longest call in ms"],
        **{name: found[f"after warmup: {name}"] for name in ("compiles", "tunings")},
    )
    headings = "", "tunings", "the 200 calls", "kernel time over that of tuning each length", "at worst"
    return f"{table(headings, rows)}\n\n{closing}"


def first_step() -> str:
    found = read("first_step").pivot(index=["run", "measure"], columns="library", values="value")
    found.loc[("background", "GPU time"), :] = found.loc[("background", "GPU us")] / found.loc[("tune", "GPU us")]
    lines = {
        "keys": ("tune", "keys", "{:.0f}"),
        "the first step, under `tune`": ("tune", "seconds", "{:.1f} s"),
        "its results' difference from Triton's": ("beside_triton", "difference", "{:.1g}"),
        "launches with another config than Triton's": ("beside_triton", "other picks", "{:.0f}"),
        "the largest of their times, over Triton's": ("beside_triton", "most time over Triton's", "{:.3f}"),
        "the first step, under `background`": ("background", "seconds", "{:.1f} s"),
        "Triton's first step with one config for each kernel": ("one_config", "seconds", "{:.1f} s"),
        "under `background`: the longest later step": ("background", "longest later step", "{:.2f} s"),
        "the time until all keys are tuned": ("background", "seconds until all are tuned", "{:.0f} s"),
        "a step's GPU time then, over that under `tune`": ("background", "GPU time", "{:.3f}"),
        "the first step of a second process": ("second_process", "seconds", "{:.2f} s"),
        "the same for Triton, with its cache of results": ("triton_second_process", "seconds", "{:.2f} s"),
    }
    rows = [
        (text, *("" if pd.isna(value) else form.format(value) for value in found.loc[(run, measure)]))
        for text, (run, measure, form) in lines.items()
    ]
    least, most = (found.fla_delta["beside_triton", f"{end} stored over alone"] for end in ("least", "most"))
    return f"""\
{table(["", *(f"`{name}`" for name in found.columns)], rows)}

fla passes its own `do_bench`, and each stored time is {least:.2f} to {most:.2f} times what that gives for the kernel \
alone."""


def large() -> str:
    found, cases = serving(), {"60 GiB, gather_pages": "reads 512 pages of 60 GiB"}
    cases["30 GiB, add_to_rows"] = "updates 4 rows of 30 GiB"
    rows = [
        (
            text,
            f"{found[f'{name}: seconds']:.1f} s",
            *(f"{found[f'{name}: {n}']:.0f}" for n in ("configs timed", "wrong")),
        )
        for name, text in cases.items()
    ]
    return table(["a kernel that", "first call", "configs timed", "wrong rows afterwards"], rows)


def functions() -> str:
    found = read("functions")
    shapes, host = found[:-1], found.iloc[-1]
    ours = shapes[shapes.winner == "triton"]
    return f"""\
On {len(ours)} of {len(shapes)} shapes it chooses its own kernels, which are \
{mean_and_range(ours.peer / ours.ours)} as fast as `torch.matmul`. A hit adds {host.ours - host.peer:.1f} µs of host \
time to a function of three tensors and a number."""


def shortlists() -> str:
    found = read("shortlist").set_index(["kernel", "configs"])
    rows = [
        (
            *(f"`{kernel}`", own["keys"].max()),
            *(f"{row.mean_loss:.1%} ({row.worst_loss:.1%})" for row in own.itertuples()),
            f"{own.mean_loss_to_best.iloc[-1]:.1%} ({own.worst_loss_to_best.iloc[-1]:.1%})",
        )
        for kernel, own in found.groupby("kernel")
    ]
    return table(["kernel", "keys", "1 config", "2", "4", "4, against the best of all configs"], rows)


def moe() -> str:
    titles = {"vllm": "vLLM 0.36", "sglang": "SGLang 1.0.1", "bf16": "bf16", "fp8": "block fp8"}
    rows = []
    for run, own in read("moe").groupby("run"):
        times = own[own.tokens != "seconds"]
        gains = (mean_and_range(times[side] / times.ours) for side in ("default", "file"))
        seconds = own.ours[own.tokens == "seconds"].item()
        rows.append((", ".join(titles[word] for word in str(run).split("-")), *gains, f"{seconds:.0f} s"))
    return table(["layer", "gain over the engine's default", "over the file that it ships", "the command"], rows)


def search() -> str:
    held_out = read("held_out").groupby("operation").default_share
    rows = [
        (
            f"`{name}`",
            *(f"{searched(part, 'trials', name).mean():.0f}" for part in ("cold", "exhaustive")),
            f"{searched('exhaustive', 'share', name).min():.3f}",
            f"{geometric_mean(held_out.get_group(name)):.3f}",
        )
        for name in read("search").query("part == 'exhaustive'").operation.unique()
    ]
    headings = "trials a shape", "instances to choose from", "least share of the best speed", "the default's share"
    spaces = read("search").query("part == 'space'").pivot(index="problem", columns="measure", values="value")
    worst, own = spaces.loc["one rule over a million"], spaces.drop("one rule over a million")
    return f"""\
{table(["operation", *headings], rows)}

Finding the valid instances among up to {own.combinations.max() / 1e9:.1f} billion combinations takes \
{own.ready_s.max():.2f} s at most. A million that one rule must see one by one take {worst.ready_s:.1f} s."""


def replay() -> str:
    rows = [
        (
            *key,
            *(
                f"{own.groupby('space')[each].median().mean():.3f} ({own[each].mean():.3f})"
                for each in ("share_32", "share_64")
            ),
            f"{own.ask_ms.mean():.1f}",
        )
        for key, own in read("replay").groupby(["folder", "sampler"], sort=False)
    ]
    return table(["spaces", "sampler", "32 trials", "64 trials", "ms an ask"], rows)


def models() -> str:
    rows = [
        (
            f"{row['model']}, {row['precision']}",
            *(f"{row[f'{side}_ms']:.1f} ms ({row[f'{side}_host_ms']:.0f})" for side in ("torch", "tuner")),
            f"{row['speed_up']:.3f}x" + " (the gradients differ)" * (not row["matches"]),
        )
        for row in read("training").to_dict("records")
    ]
    rows += [
        (f"VAE decoder, bf16, {r.layout}", f"{r.torch_ms} ms", f"{r.tuner_ms} ms", f"{r.torch_ms / r.tuner_ms:.2f}x")
        for r in read("vae").itertuples()
    ]
    return table(["model", "eager torch", "converted", "speed-up"], rows)


def commands() -> str:
    return """\
`tuner --help` answers in {help_s:.2f} s. `tuner report` takes {report_s:.0f} s for {problems:,.0f} problems with \
{trials:,.0f} trials, and the page has {report_mb:.1f} MB.""".format(**read("commands").set_index("measure").value)


def scale() -> str:
    rows = [
        (row.command, f"{row.small_s:.1f} s", f"{row.large_s:.1f} s", f"{row.large_mib - row.small_mib:,.0f} MiB")
        for row in read("scale").itertuples()
    ]
    return table(["", "one entry or line", "60,000 entries or 100,000 lines", "more memory"], rows)


def chart() -> str:
    configs, seconds, _ = long_list()
    (ours, theirs), host = (seconds.ours.sum(), seconds.peer.sum()), beside_triton("host.*autotune").loc["matmul"]
    means = {name: geometric_mean(own) for name, own in speedups().items()}
    return bar_chart(
        {
            f"Tuning a matmul with {configs} on five shapes, on an H100 (less is better)": [
                Bar("tuner.autotune", ours, f"{ours:.0f} s"),
                Bar("triton.autotune", theirs, f"{round(theirs, -1):,.0f} s, estimated", is_ours=False),
            ],
            "The host's time for a cached launch of it (less is better)": [
                Bar("tuner.autotune", host.ours, f"{host.ours:.1f} µs"),
                Bar("triton.autotune", host.peer, f"{host.peer:.1f} µs", is_ours=False),
            ],
            "The built-in kernels beside the faster of eager torch and torch.compile (more is better)": [
                *(Bar(name, speedup, f"{speedup:.2f}x") for name, speedup in means.items()),
                Bar("torch", 1, "1x", is_ours=False),
            ],
        }
    )


BLOCKS = (
    *(program_headline, programs, decoder),
    *(headline, built_in, operations, decorator, large_rows, packages, first_step, lengths, large),
    *(functions, shortlists, moe, search, replay, models, commands, scale),
)


def published() -> dict[Path, str]:
    """What each file should hold."""
    texts = {each.__name__: each() for each in BLOCKS}
    place = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    return {HERE / "speed.svg": chart()} | {
        page: place.sub(lambda found: f"<!-- {found[1]} -->\n\n{texts[found[1]]}\n\n<!-- end -->", page.read_text())
        for page in (ROOT / "README.md", ROOT / "docs/benchmarks.md")
    }


if __name__ == "__main__":
    for path, text in published().items():
        path.write_text(text)
