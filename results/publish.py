"""Write the manual's figures and the README's chart from the files beside this one: `python results/publish.py`.

In a page, the function of that name fills the place between `<!-- NAME -->` and `<!-- end -->`.
"""

import json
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


def beside_triton(start: str) -> pd.DataFrame:
    rows = read("autotune")
    return rows[rows.measure.str.match(start)].set_index("case")


def long_list() -> tuple[str, pd.DataFrame, float]:
    """How many configs it has, the seconds of tuning it, and how much slower than the best our winners are."""
    seconds, winners = beside_triton(r"seconds for \d+ configs \("), beside_triton("winner")
    count = int(seconds.measure.iloc[0].split()[2])
    return f"{count:,} configs", seconds, geometric_mean(winners.ours / winners.peer) - 1


def held_out_share(column: str) -> float:
    return geometric_mean(read("held_out").groupby("operation")[column].agg(geometric_mean))


def headline() -> str:
    (configs, seconds, loss), winners = long_list(), beside_triton("winner")
    rows = [
        (
            f"`{name}`",
            f"{geometric_mean(own.speedup_over_peers):.2f}x; "
            f"from {own.speedup_over_peers.min():.2f}x to {own.speedup_over_peers.max():.2f}x",
            f"{own.share_of_ceiling.min():.0%} to {own.share_of_ceiling.max():.0%}",
            f"{searched('cold', 'first_s', name).mean():.0f} s, {searched('cold', 'further_s', name).mean():.1f} s",
        )
        for name, own in timed().items()
    ]
    headings = "operation", "against the faster of eager torch and `torch.compile`", "of the hardware's ceiling"
    steps = ", ".join(
        f"{row.model} at {row.speed_up:.2f}x" for row in read("training").query("precision == 'bf16'").itertuples()
    )
    headings += ("tuning a first shape from cold, and a further one",)
    return f"""\
On an H100, a matmul with {configs} tunes five shapes in {seconds.ours.sum():.0f} s, where `triton.autotune` \
would take an estimated {round(seconds.peer.sum(), -1):,.0f} s.
The winners are within {loss:.1%} of the best on average, and {(winners.ours / winners.peer).max() - 1:.0%} at worst.

{table(headings, rows)}

The speed-ups are geometric means for our Triton kernels. Where torch is faster, it wins the tuning and runs instead.
With no tuning, shapes outside the shipped table run at {held_out_share("share"):.2f} of their tuned speed.
Converted training steps in bf16 run {steps}."""


def operations() -> str:
    parts = []
    for name, own in timed().items():
        sides = [side for side in ("tuner", "eager", "compiled") if own[f"{side}_us"].notna().any()]
        rows = [
            (
                *(row["problem"], f"{row['mib']:.0f}", f"`{row['instance'].partition(':')[0]}`"),
                *(f"{row[f'{side}_us']:,.1f}" for side in sides),
                *(f"{row['speedup_over_peers']:.2f}x", f"{row['share_of_ceiling']:.1%}"),
            )
            for row in own.to_dict("records")
        ]
        mean = "geometric mean", *[""] * (len(sides) + 2), f"{geometric_mean(own.speedup_over_peers):.2f}x", ""
        parts.append(table([f"`{name}`", "MiB", "family", *sides, "speed-up", "of ceiling"], [*rows, mean]))
    figures = read_figures(HERE / "h100.csv")
    rate = {each.problem: each.value / 1e3 for each in figures if not each.operation}
    host = {each.implementation: each.value for each in figures if each.measure == "host_us"}
    closing = """\
The ceilings are {read:.2f} TB/s for a read, {copy:.2f} TB/s for a copy, {fp32:.0f} T fp32 \
instructions/s and {bf16:.0f} TFLOP/s in bf16.
A cached `ops.reduce` of a 64x64 tensor takes {tuner:.1f} µs of the host, and `torch.sum` takes {eager:.1f} µs."""
    return "\n\n".join([*parts, closing.format(**rate, **host)])


def decorator() -> str:
    configs, seconds, loss = long_list()
    winners, four = beside_triton("winner"), beside_triton("seconds for 4 ")
    first, four = four.iloc[0], four[1:]
    rows = [
        (
            *(shape, f"{seconds.ours[shape]:.1f} s", f"{seconds.peer[shape]:,.0f} s"),
            *(f"{winners.ours[shape]:.1f} µs", f"{winners.peer[shape]:.1f} µs"),
            *(f"{four.ours[shape]:.2f} s", f"{four.peer[shape]:.2f} s"),
        )
        for shape in seconds.index
    ]
    sums = f"{seconds.ours.sum():.1f} s", f"{seconds.peer.sum():,.0f} s", f"{loss:.1%} slower", ""
    rows.append(("all", *sums, f"{four.ours.sum():.2f} s", f"{four.peer.sum():.2f} s"))
    headings = f"{configs}: ours", "Triton's, estimated", "our winner", "the best of all", "4 configs: ours", "Triton's"
    tuned, plain = beside_triton("host.*autotune"), beside_triton("host.*grid")
    kernels = {"add": "a vector sum with 4 arguments", "matmul": "the matmul, with a heuristic and a callable grid"}
    hosts = [
        (text, *(f"{each[name]:.1f} µs" for each in (tuned.ours, tuned.peer, plain.peer)))
        for name, text in kernels.items()
    ]
    return f"""\
{table(["M x N x K", *headings], rows)}

With 4 configs, both sides have tuned another small kernel first. That took us {first.ours:.1f} s, since it starts the \
workers, and Triton {first.peer:.1f} s.

{table(["host time of a cached launch", "ours", "`triton.autotune`", "plain `kernel[grid]`"], hosts)}"""


def packages() -> str:
    rows = [
        (
            f"{package} {version}",
            case,
            own.kernel.nunique(),
            own.refused.sum(),
            f"{own.largest_relative_rms_difference.max():.0e}".replace("0e+00", "0"),
        )
        for (package, version, case), own in read("packages").groupby(["package", "version", "case"], sort=False)
    ]
    return table(["package", "case", "kernels", "configs refused", "difference"], rows)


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


def fla() -> str:
    found = serving()
    rows = [
        (when, *(f"{found[f'fla, {side}, {when}: seconds']:.3g} s" for side in ("ours", "triton")))
        for when in ("cold", "second process")
    ]
    return f"""\
{table(["the first step", "`tuner.patch()`", "`triton.autotune`"], rows)}

We tune {found["fla, ours, cold: keys tuned"]:.0f} keys and leave {found["fla, ours, cold: left to Triton"]:.0f} \
kernels to Triton. The largest relative RMS difference in the output or a gradient is \
{found["fla, triton, cold: relative RMS difference"]:.2g}."""


def search() -> str:
    rows = [
        (
            f"`{name}`",
            *(f"{searched('cold', measure, name).mean():.1f} s" for measure in ("first_s", "further_s")),
            *(f"{searched(part, 'trials', name).mean():.0f}" for part in ("cold", "exhaustive")),
            f"{searched('exhaustive', 'share', name).min():.3f}",
        )
        for name in timed()
    ]
    headings = "first shape, cold", "further shapes, each", "trials a shape", "preferred instances"
    spaces = read("search").query("part == 'space'").pivot(index="problem", columns="measure", values="value")
    worst, built_in = spaces.loc["one rule over a million"], spaces.drop("one rule over a million")
    return f"""\
{table(["operation", *headings, "least share of the exhaustive search's speed"], rows)}

A built-in operation's space, of up to {built_in.combinations.max() / 1e9:.1f} billion combinations, is ready \
to search in {built_in.ready_s.max():.2f} s at most.
A million combinations that one rule must see one by one take {worst.ready_s:.1f} s."""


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


def prediction() -> str:
    def column(name: str) -> list[str]:
        shares = (searched("predict", measure, name) for measure in ("share", "default_share"))
        binaries, median, first = (
            searched("misses", each, name).item() for each in ("binaries", "median_ms", "first_ms")
        )
        means = [f"{geometric_mean(each):.3f}, {each.min():.3f}" for each in shares]
        return [*means, f"{binaries:.0f}", f"{median:.1f} ms, {first:.0f} ms"]

    names = read("search").query("part == 'predict'").operation.unique()
    measures = (
        "a prediction's share of the tuned speed: geometric mean, and the least",
        "the same for the default",
        "binaries for 1,000 row counts",
        "a miss: the median, and the first in a process",
    )
    return table(["in bf16", *(f"`{name}`" for name in names)], zip(measures, *map(column, names), strict=True))


def shipped() -> str:
    def held(name: str) -> int:
        return len(json.loads((ROOT / f"instances/shipped/h100/{name}.json").read_text())["entries"])

    rows = [
        (
            *(f"`{name}`", held(name), len(own), f"{geometric_mean(own.share):.3f}", f"{own.share.min():.3f}"),
            *(
                f"{geometric_mean(own.default_share):.3f}",
                f"{own.select_ms.iloc[0]:.0f} ms",
                f"{own.select_ms[1:].median():.1f} ms",
            ),
        )
        for name, own in read("held_out").groupby("operation", sort=False)
    ]
    rows.append(
        ("all five", "", "", f"{held_out_share('share'):.3f}", "", f"{held_out_share('default_share'):.3f}", "", "")
    )
    headings = "geometric mean", "least", "the default alone", "the first miss", "a later miss"
    return table(["operation", "problems in its table", "shapes outside", *headings], rows)


def training() -> str:
    rows = [
        (
            *(row["model"], row["precision"]),
            *(f"{row[f'{side}_ms']:.1f} ms ({row[f'{side}_host_ms']:.0f})" for side in ("torch", "tuner")),
            *(f"{row['speed_up']:.3f}x", "match" if row["matches"] else "differ"),
        )
        for row in read("training").to_dict("records")
    ]
    return table(["model", "precision", "torch", "converted", "speed-up", "gradients"], rows)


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
    speedups = {name: geometric_mean(own.speedup_over_peers) for name, own in timed().items()}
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
            "The built-in operations beside the faster of eager torch and torch.compile (more is better)": [
                *(Bar(name, speedup, f"{speedup:.2f}x") for name, speedup in speedups.items()),
                Bar("torch", 1, "1x", is_ours=False),
            ],
        }
    )


BLOCKS = (
    *(headline, operations, decorator, packages, fla, lengths),
    *(search, replay, prediction, shipped, training, commands, scale),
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
