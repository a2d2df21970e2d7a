"""Record a training step, tune it, export the table and serve from it, each in a process of its own."""

import json

from support import ON_GPU, output_of, python

STEP = """
import copy, sys, torch, tuner

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False
torch.manual_seed(0)
layers = torch.nn.Conv2d(4, 4, 2), torch.nn.GroupNorm(2, 4), torch.nn.LayerNorm(4)
theirs = torch.nn.Sequential(*layers).to(device)
ours = tuner.nn.convert(copy.deepcopy(theirs))
x, weights = torch.randn(2, 4, 3, 5, device=device), torch.randn(2, 4, 2, 4, device=device)
if len(sys.argv) > 1:
    tuner.warmup(sys.argv[1])
for model in (theirs, ours):
    (model(x) * weights).sum().backward()
for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
    torch.testing.assert_close(own.grad, other.grad, rtol=1e-3, atol=1e-4)
try:
    tuner.ops.reduce(x, "sum")
except tuner.NotTunedError:
    print("strict")
"""


def test_a_recorded_step_runs_from_the_exported_table_with_torchs_gradients(db, tmp_path):
    calls, table = tmp_path / "calls.jsonl", tmp_path / "table.json"
    output_of(python("-c", STEP[: STEP.index("try:")], TUNER_RECORD=str(calls)))
    tuned = json.loads(output_of(python("-m", "tuner", "tune", "--workload", calls, "--trials", 1 + ON_GPU, "--json")))
    assert sorted(each["operation"] for each in tuned) == ["conv2d_bwd_weight", *["norm_bwd_gamma_beta"] * 2, "reduce"]
    output_of(python("-m", "tuner", "export", table))
    db.unlink()
    assert output_of(python("-c", STEP, calls, TUNER_DB=str(table), TUNER_ON_MISS="error")) == "strict\n"
