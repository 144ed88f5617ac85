"""One rank of one contender, interface and batch of cluster.py, which starts it. Its report is a JSON file."""

import hashlib
import importlib
import json
import os
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import timing
from cluster_interfaces import Batch, Group, Interface, LowLatency, Normal, Wrong

CALLS_A_RUN = 10
FORMATS = {"BF16": False, "FP8": True}


class Skipped(Exception):
    pass


class Report:
    """Saved after each step, so that it outlives a crash in the next."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.facts: dict[str, Any] = {"points": [], "digests": {}}

    def save(self, **facts: Any) -> None:
        self.facts |= facts
        aside = self.path.with_suffix(".partial")
        aside.write_text(json.dumps(self.facts))
        aside.replace(self.path)


def open_interface(settings: SimpleNamespace, batch: Batch) -> Interface:
    if settings.interface == "ExpertGroup":
        return Group(batch, settings.sizes, settings.sms)
    ours = settings.contender != "DeepEP"
    if not ours:
        # This folder has a deep_ep.py of its own.
        sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != Path(__file__).resolve().parent]
        if not find_spec("deep_ep"):
            raise Skipped("it is not installed")
    deep_ep = importlib.import_module("expertway.deep_ep" if ours else "deep_ep")
    return Normal(batch, deep_ep, settings.sms) if settings.interface == "normal" else LowLatency(batch, deep_ep)


def round_trip(interface: Interface, fp8: bool) -> tuple[Any, Tensor]:
    """Dispatch, experts and combine. The experts scale their rows by the rank's factor, or ones in place of FP8."""
    received = interface.dispatch(fp8)
    rows = torch.ones_like(received.rows, dtype=torch.bfloat16) if fp8 else received.rows
    return received, interface.combine(rows * interface.batch.factor, received)


def check(interface: Interface, run: Callable[[], tuple[Any, Tensor]], fp8: bool) -> str:
    """Runs on several batches, so that stale rows show. Returns a digest of the sums that round."""
    batch = interface.batch
    for seed, exact in enumerate([True, True, False] if interface.ours else [True, True]):
        batch.fill(seed, exact)
        received, y = run()
        interface.finish()
        interface.check_received(received, fp8)
        if exact:
            interface.check_combined(y, torch.ones_like(batch.x) if fp8 else batch.x)
    return hashlib.sha256(y.cpu().view(torch.uint8).numpy()).hexdigest()


def measure(interface: Interface, call: Callable[[], object], runs: int) -> dict[str, float]:
    call()
    interface.finish()
    before, times = interface.bytes_moved(), []
    for _ in range(runs):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(CALLS_A_RUN):
            call()
        interface.finish()
        times.append((time.perf_counter() - start) / CALLS_A_RUN)
    slowest = torch.tensor(times)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    point = {"us": 1e6 * statistics.median(slowest.tolist())}
    for name, after in interface.bytes_moved().items():
        moved = torch.tensor(after - before[name])
        dist.all_reduce(moved)
        point[name] = moved.item() / (runs * CALLS_A_RUN * dist.get_world_size())
    return point


def run_eagerly(interface: Interface, runs: int, report: Report) -> None:
    report.save(stage="checking eagerly")
    digests = [check(interface, partial(round_trip, interface, fp8), fp8) for fp8 in FORMATS.values()]
    report.save(stage="timing eagerly", digests={"eager": digests})
    for name, fp8 in FORMATS.items():
        point = measure(interface, partial(interface.dispatch, fp8), runs)
        report.facts["points"].append({"operation": f"dispatch {name}"} | point)
    received = interface.dispatch(False)
    point = measure(interface, partial(interface.combine, received.rows, received), runs)
    report.facts["points"].append({"operation": "combine"} | point)


def run_in_graphs(interface: Interface, runs: int, report: Report) -> None:
    """A graph holds both calls: DeepEP's low-latency calls take turns with two buffers, each clearing the other."""
    report.save(stage="checking in a graph")
    digests = [check(interface, timing.Graph(partial(round_trip, interface, fp8)), fp8) for fp8 in FORMATS.values()]
    report.save(stage="timing in a graph", digests=report.facts["digests"] | {"graph": digests})

    def without_experts(fp8: bool) -> Tensor:
        received = interface.dispatch(fp8)
        return interface.combine(torch.empty_like(received.rows, dtype=torch.bfloat16), received)

    for name, fp8 in FORMATS.items():
        point = measure(interface, timing.Graph(partial(without_experts, fp8)), runs)
        report.facts["points"].append({"operation": f"graph: dispatch {name}, combine"} | point)


def work(settings: SimpleNamespace, report: Report) -> None:
    report.save(stage="starting")
    if settings.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    store = dist.PrefixStore(settings.prefix, dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    batch = Batch(settings.tokens, settings.hidden, settings.num_experts, settings.top_k, settings.device)
    interface = open_interface(settings, batch)
    report.save(nodes=interface.nodes())
    run_eagerly(interface, settings.runs, report)
    if settings.device == "cuda" and (settings.interface, settings.sizes) != ("ExpertGroup", "exact"):
        run_in_graphs(interface, settings.runs, report)
    dist.barrier()


def main() -> None:
    report = Report(Path(sys.argv[2]))
    try:
        work(SimpleNamespace(**json.loads(sys.argv[1])), report)
    except Skipped as error:
        report.save(status="skipped", reason=str(error))
    except Wrong as error:
        report.save(status="wrong", reason=str(error))
    except Exception as error:
        traceback.print_exc()
        report.save(status="failed", reason=f"{type(error).__name__}: {error}")
    else:
        report.save(status="ok")
    sys.stdout.flush()
    # The destructors of DeepEP's buffers wait for every rank, and one may have failed.
    os._exit(0)


if __name__ == "__main__":
    main()
