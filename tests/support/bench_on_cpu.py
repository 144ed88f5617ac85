"""`bench_on_cpu.py SCRIPT ...` runs benches/layer.py or its worker with the CPU for a GPU, and stand-ins for the peers.

`STAND_INS` says how each peer misbehaves, such as `vllm=crashes,marlin=hangs`.
"""

import os
import runpy
import sys
import time
import types
from functools import partial
from pathlib import Path

import torch

# This replaces tests/support, as running the script itself would.
sys.path.pop(0)
sys.path.insert(0, str(Path(sys.argv[1]).parent))

import peers
import timing
import workloads
from peers import base, codes

FAULTS = dict(each.split("=") for each in os.environ.get("STAND_INS", "").split(",") if each)
FAULTY_TOKENS = 2


class Graph:
    def __init__(self, run):
        self.run, self.result = run, run()

    def __call__(self):
        return self.result.copy_(self.run())


class StandIn(base.Base):
    def __init__(self, job, shape, weights):
        super().__init__(job, shape, weights)
        self.weights, self.fault, self.calls = weights, FAULTS.get(job.peer), 0
        if self.fault == "refuses":
            raise ValueError("not this shape")
        if job.format != "bf16":
            for w in weights:
                codes.quantize(w, job.format)

    def compile(self, batch):
        pass

    def variants(self, batch):
        return {f"{self.job.mode}{speed}": partial(self.run, batch, speed) for speed in ("slow", "fast")}

    def run(self, batch, speed):
        time.sleep(0.02 * (speed == "slow"))
        y = workloads.reference.experts(*batch, *self.weights).bfloat16()
        if len(y) == FAULTY_TOKENS:
            self.calls += 1
            if self.fault == "wrong" and speed == "fast":
                y[-1] = 0
            # By then it has been checked, and is being timed.
            if self.fault == "crashes" and self.calls > 10:
                os._exit(7)
            if self.fault == "hangs":
                time.sleep(600)
        return y


def span(run):
    start = time.perf_counter()
    run()
    return start, time.perf_counter()


workloads.DEVICE, workloads.backend = "cpu", lambda: "cpu"
timing.Graph, timing.span = Graph, span
timing.microseconds = lambda spans: [1e6 * (end - start) for start, end in spans]
for name in ("synchronize", "current_stream", "set_stream", "reset_peak_memory_stats"):
    setattr(torch.cuda, name, lambda *_: None)
torch.cuda.memory_allocated = torch.cuda.max_memory_allocated = lambda: 0
torch.cuda.get_device_name = lambda: "no GPU"
sys.modules["limit"] = types.SimpleNamespace(parts=lambda p: {"reading": p.x.clone})
for name in peers.PEERS:
    sys.modules[f"peers.{name}"] = None if FAULTS.get(name) == "missing" else types.SimpleNamespace(Layer=StandIn)

del sys.argv[0]
if sys.argv[0].endswith("layer.py"):
    torch.cuda.is_available = lambda: True
    # Expertway's own workers need these stand-ins too.
    sys.executable = sys.argv[sys.argv.index("--python") + 1]
runpy.run_path(sys.argv[0], run_name="__main__")
