"""Workload files, as people and spreadsheets save them."""

import io

import pandas as pd
import pytest
from commanding import Terminal
from support import NORM, ROOT, problem

from tuner import ArgumentError
from tuner.workloads.reading import MOST_BYTES, MOST_LINES, read_workload

OP = "norm_bwd_gamma_beta"
CLEAN = f'operation,shape,dims,dtype,calls\n{OP},8x16,,bf16,3\n{OP},2x4x8,"0,2",fp16,\n'
FRAME = pd.read_csv(io.StringIO(CLEAN))
EXPECTED = [(problem(NORM, shape="8x16", dtype="bf16"), 3), (problem(NORM, shape="2x4x8", dims="0,2", dtype="fp16"), 1)]


def read(tmp_path, content):
    path = tmp_path / "work.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [(request.case.problem, request.calls) for request in read_workload(path)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.upper().replace(",3", ",3.0E+00"),
        "Shapes of our model, March\n\n" + CLEAN.replace("3\n", '3\n,,,,\n\n# a remark, "with a quote\n'),
        f"sep=;\nOperation;Shape;Dims;Dtype;Calls;;\n{OP};8 x 16;;bfloat16;3,0;;\n{OP};2x4x8;0,2;torch.float16\n",
        f"calls\tdtype\tshape\toperation\tdims\n"
        f"2\tbf16\t8x16\t{OP}\n\tfp16\t2x4x8\t{OP}\t0 2\n1\tbf16\t8x16\t{OP}\t0\n",
        f'{{"operation": "{OP}", "shape": [8, 16], "dims": null, "dtype": "bf16", "calls": 3}}\n\n'
        f'{{"operation": "{OP}", "shape": "2x4x8", "dims": [0, 2], "dtype": "fp16"}}',
        FRAME.to_csv(),
        pd.read_csv(io.StringIO(FRAME.to_csv())).to_csv(sep=";"),
        FRAME.to_json(orient="records"),
        "// ours\n" + FRAME[:1].to_json(orient="records", indent=2) + "\ufeff" + FRAME[1:].to_json(orient="records"),
        "# ours\n" + FRAME.to_json(orient="records", lines=True).replace("\n", "\n# and [this\n\ufeff"),
        "\ufeff" + FRAME[:1].dropna(axis=1).to_csv() + "\ufeff" + FRAME[1:].dropna(axis=1).to_csv(index=False),
        CLEAN.replace("8x16", '"torch.Size([8, 16])"'),
    ],
)
def test_every_form_reads_like_the_clean_one(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


def test_numbers_are_read_as_spreadsheets_and_pandas_write_them(tmp_path):
    rows = "operation;shape;metric;p;dims\npairwise_distance;4x4x4;minkowski;{}\nreduce;{};;;{}\n"
    assert read(tmp_path, rows.format("2,5", "64.0", "0.0")) == read(tmp_path, rows.format("2.5", "64", "0"))
    with pytest.raises(ArgumentError, match="line 2: p: expected a number, got '1,500'"):
        read(tmp_path, rows.format("1,500", "64", "0"))


@pytest.mark.parametrize(
    "shape",
    ["8,192x4,608", "1,024x4", "4,096", "(8,192, 512)", "8 192 x 512", "1 024", "8.192x4", "8'192x4", "8\u202f192x4"],
)
def test_a_shape_with_a_thousands_separator_is_refused(tmp_path, shape):
    with pytest.raises(ArgumentError, match=r"line 2: shape: expected .* no thousands separator"):
        read(tmp_path, f"operation;shape\nreduce;{shape}\n")


@pytest.mark.parametrize("shape", ["8,192,512", "8, 192, 512", "[8, 192, 512]", "8 192 512", "8x192x512"])
def test_a_shape_with_one_kind_of_separator_has_a_dim_between_each(tmp_path, shape):
    assert read(tmp_path, f"operation;shape\nreduce;{shape}\n")[0][0].x.shape == (8, 192, 512)


def test_a_bad_last_row_stops_the_command_before_anything_is_tuned(tmp_path, db, capsys):
    (tmp_path / "work.csv").write_text(f"{CLEAN}{OP},8x16,,bf17,1\n")
    assert "line 4: dtype:" in Terminal(capsys).refuses(f"tune --workload {tmp_path}/work.csv") and not db.exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "found no problem"),
        ("shape,dtype\n8x8,bf16\n", "`operation` column"),
        ("title\n" + CLEAN.replace("2x4x8", "2x4x"), "line 4: shape:"),
        (CLEAN.replace("dtype", "dtpye"), "line 2: dtpye:"),
        (CLEAN.replace('"0,2",fp16,', "0,2,fp16,1"), "line 3: the cell '1' has no heading"),
        (CLEAN.replace(",3", ",1.000"), "line 2: calls:"),
        (CLEAN.replace(",3", ",0"), "line 2: calls:"),
        (CLEAN + "softmax,8x8\n", "line 4: operation:"),
        ('{"operation": \n', "line 1: expected one JSON object"),
        ("[" * 100_000, "found no problem"),
        ('{"a": ' * 100_000, "line 1: expected one JSON object"),
        ('# ours\n[\n{"operation": "reduce", "shape": 4},\n\n7]', "line 5: expected one JSON object"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN + "\n" * MOST_LINES, "at most 500,000 lines"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_bad_file_is_refused_with_its_line_and_field(tmp_path, content, words):
    with pytest.raises(ArgumentError, match=words):
        read(tmp_path, content)


def test_the_example_holds_eight_distinct_problems():
    assert len(read_workload(ROOT / "examples/models.csv")) == 8


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    with pytest.raises(ArgumentError, match="at most 256 MiB"):
        read_workload(tmp_path / "huge.csv")
