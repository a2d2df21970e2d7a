"""Record a training step, tune it, export the table, and serve from that in a new process."""

import torch
from commanding import Terminal
from forked_python import forked_python
from support import ON_GPU

import tuner

STEP = """
import copy, torch, tuner
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
layers = torch.nn.Conv2d(4, 4, 2), torch.nn.GroupNorm(2, 4), torch.nn.LayerNorm(4)
theirs = torch.nn.Sequential(*layers).to(device)
ours = tuner.nn.convert(copy.deepcopy(theirs))
x, weights = torch.randn(2, 4, 3, 5, device=device), torch.randn(2, 4, 2, 4, device=device)
for model in (theirs, ours):
    (model(x) * weights).sum().backward()
for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
    torch.testing.assert_close(own.grad, other.grad, rtol=1e-3, atol=1e-4)
"""
SERVING = f"""
import sys, torch, tuner
torch.backends.cudnn.allow_tf32 = False
tuner.warmup(sys.argv[1])
{STEP}
try:
    tuner.ops.reduce(x, "sum")
except tuner.NotTunedError:
    print("strict")
"""


def test_a_recorded_step_runs_from_the_exported_table_with_torchs_gradients(db, tmp_path, monkeypatch, capsys):
    calls, table, run = tmp_path / "calls.jsonl", tmp_path / "table.json", Terminal(capsys)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    tuner.configure(record=calls)
    try:
        exec(STEP, {})
    finally:
        tuner.configure(record="")
    tuned = run.json(f"tune --workload {calls} --trials {1 + ON_GPU}")
    names = sorted(each["operation"] for each in tuned)
    assert names == ["conv2d_bwd_weight", "group_norm", "layer_norm", "norm_bwd", "norm_bwd", "reduce"]
    run(f"export {table}")
    db.unlink()
    assert forked_python("-c", SERVING, calls, TUNER_DB=str(table), TUNER_ON_MISS="error")[0] == "strict\n"
