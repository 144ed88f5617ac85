"""Checks, then times, dispatch and combine between the processes that torchrun starts, on one node or many.

The contenders are Expertway over NCCL, Expertway over NVSHMEM, and DeepEP if it is installed. CPU ranks have Expertway
over Gloo. Each runs in processes of its own, since a process can start NVSHMEM only once, and a fault can end it.

Every contender must give a reference's bits, eagerly and in a CUDA graph, on rows whose sums are exact. Expertway's
transports must also give each other's bits on rows whose sums round.

A figure is the slowest rank's time for one call, by the host's clock: the median over runs of 10 calls each. A graph
holds a dispatch and its combine. Bytes are an ExpertGroup's own counts, for the mean rank. FP8 rows are cast as they
are sent, except in normal mode, which is given them cast.

The exit status is 1 if a result is wrong, or if one of Expertway's transports that was asked for could not run.
"""

import argparse
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

CONTENDERS = ["nccl", "nvshmem", "gloo", "DeepEP"]
INTERFACES = ["ExpertGroup", "normal", "low-latency"]
LOW_LATENCY_TOKENS = 512
# Once one rank's worker has failed, the others have this long to say what they saw.
GRACE_SECONDS = 10

Record = dict[str, Any]


def reason_to_skip(case: Record, device: str) -> str | None:
    if case["contender"] in (("nccl", "nvshmem") if device == "cpu" else ("gloo",)):
        return "it needs GPUs" if device == "cpu" else "it joins CPU ranks"
    if case["interface"] == "low-latency" and case["tokens"] > LOW_LATENCY_TOKENS:
        return f"low-latency mode is for up to {LOW_LATENCY_TOKENS} tokens"
    return None


def wait(worker: subprocess.Popen[bytes], store: dist.Store, seconds: float) -> str | None:
    """Waits for the worker to end. If it had to be stopped, returns why."""
    deadline, reason = time.monotonic() + seconds, f"it did not finish within --timeout, {seconds:g} s"
    try:
        while worker.poll() is None:
            if time.monotonic() > deadline:
                return reason
            if store.check(["failed"]) and time.monotonic() + GRACE_SECONDS < deadline:
                deadline, reason = time.monotonic() + GRACE_SECONDS, "it was stopped, as another rank had failed"
            time.sleep(0.2)
        return None
    finally:
        worker.kill()
        worker.wait()


def run_worker(settings: Record, store: dist.Store) -> Record:
    """What this rank's worker reported, with why it failed if it did."""
    environment = os.environ | {"EXPERTWAY_DEEP_EP": "0"}
    if settings["contender"] in ("nccl", "nvshmem"):
        environment["EXPERTWAY_TRANSPORT"] = settings["contender"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        command = [sys.executable, str(Path(__file__).with_name("cluster_worker.py")), json.dumps(settings), str(path)]
        worker = subprocess.Popen(command, env=environment)
        stopped = wait(worker, store, settings["timeout"])
        report: Record = json.loads(path.read_text()) if path.exists() else {}
    if "status" not in report:
        code = worker.returncode
        ended = f"was killed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
        report |= {"status": "failed", "reason": stopped or f"its process {ended}; see its output above"}
        report["died"] = not stopped
    report["order"] = 0 if report["status"] == "ok" else store.add("failed", 1)
    return report


def run_case(settings: Record, store: dist.Store) -> Record:
    """The reports of all ranks, as one."""
    reports: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(reports, run_worker(settings, dist.PrefixStore(settings["prefix"], store)))
    result = {"status": "ok", "nodes": reports[0].get("nodes"), "points": reports[0].get("points", [])}
    launches = [launch for launch in ("eager", "graph") if all(launch in each.get("digests", {}) for each in reports)]
    result["digests"] = {launch: [each["digests"][launch] for each in reports] for launch in launches}
    if faulty := [rank for rank, each in enumerate(reports) if each["status"] != "ok"]:
        # The other failures are usually this one's echoes.
        blame = [(each["status"] != "wrong", not each.get("died"), each["order"]) for each in reports]
        rank = min(faulty, key=blame.__getitem__)
        status, stage = reports[rank]["status"], reports[rank].get("stage", "starting")
        where = "" if status == "skipped" else f"rank {rank}, {stage}: "
        result |= {"status": status, "reason": where + reports[rank]["reason"]}
    return result


def compare_transports(cases: list[Record]) -> list[Record]:
    """Whether NVSHMEM gave NCCL's bits, wherever both got that far."""
    comparisons = []
    for nccl, nvshmem in itertools.product(cases, repeat=2):
        shared = {name: nccl[name] for name in ("tokens", "interface")}
        if (nccl["contender"], nvshmem["contender"]) != ("nccl", "nvshmem") or not shared.items() <= nvshmem.items():
            continue
        for launch in sorted(nccl.get("digests", {}).keys() & nvshmem.get("digests", {}).keys()):
            pairs = enumerate(zip(nccl["digests"][launch], nvshmem["digests"][launch], strict=True))
            comparisons.append(
                shared | {"launch": launch, "differing_ranks": [rank for rank, (a, b) in pairs if a != b]}
            )
    return comparisons


def print_report(report: Record) -> None:
    cases, contenders = report["cases"], report["contenders"]
    print(f"\n{report['ranks']} ranks on {report['device']}; nodes: {report['nodes'] or 'unknown'}")
    print(f"{'tokens':>7}  {'interface':<13}{'median us':<34}" + "".join(f"{name:>10}" for name in contenders))
    rows: dict[tuple[int, str, str], dict[str, Record]] = {}
    for case in cases:
        for point in case.get("points", []):
            rows.setdefault((case["tokens"], case["interface"], point["operation"]), {})[case["contender"]] = point
    for (tokens, interface, operation), points in rows.items():
        times = "".join(f"{points[name]['us']:>10.0f}" if name in points else f"{'-':>10}" for name in contenders)
        rates = [
            f"{name} {point['node_bytes'] / point['us'] / 1e3:.2f}, {point['network_bytes'] / point['us'] / 1e3:.2f}"
            for name, point in points.items()
            if "node_bytes" in point
        ]
        links = f"   GB/s in the node, and the network: {'; '.join(rates)}" if rates else ""
        print(f"{tokens:>7}  {interface:<13}{operation:<34}{times}{links}")

    print()
    outcomes: dict[tuple[str, str], list[str]] = {}
    for case in cases:
        no_graph = "a graph cannot have exact sizes" if report["device"] == "cuda" else "a graph needs GPUs"
        checked = "eagerly and in a graph" if "graph" in case.get("digests", {}) else f"eagerly; {no_graph}"
        verdict = {"ok": "gave the reference's bits", "skipped": "did not run", "failed": "FAILED", "wrong": "WRONG"}
        outcome = f"{verdict[case['status']]}: {case.get('reason', checked)}"
        outcomes.setdefault((case["contender"], outcome), []).append(f"{case['interface']} at {case['tokens']}")
    for (contender, outcome), where in sorted(outcomes.items(), key=lambda item: contenders.index(item[0][0])):
        print(f"{contender} ({', '.join(where)}) {outcome}")
    differing = [each for each in report["comparisons"] if each["differing_ranks"]]
    for each in differing:
        where = f"{each['interface']} at {each['tokens']}, {each['launch']}"
        print(f"nccl and nvshmem DIFFER ({where}) on ranks {each['differing_ranks']}")
    if compared := len(report["comparisons"]):
        print(f"nccl and nvshmem gave the same bits in {compared - len(differing)} of {compared} comparisons")
    else:
        print("nccl and nvshmem were not compared, since they did not both run")
    if report["nodes"] and len(report["nodes"]) == 1:
        print("The ranks form one node, so no transport carried anything.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, help="by default, all")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES, help="the last two: deep_ep")
    parser.add_argument("--tokens", nargs="+", type=int, default=[128, 4096], help="on each rank")
    parser.add_argument("--hidden", type=int, default=7168, help="a multiple of 128")
    parser.add_argument("--experts", type=int, default=256, help="a multiple of the number of ranks")
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--sizes", choices=["auto", "exact", "worst"], default="auto", help="for an ExpertGroup")
    parser.add_argument("--sms", type=int, default=24, help="for each rank's own kernels, except in low-latency mode")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one contender, interface and batch")
    parser.add_argument("--json", type=Path, help="where rank 0 writes the results")
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")
    if min(*args.tokens, args.hidden, args.experts, args.runs, args.timeout) <= 0:
        parser.error("--tokens, --hidden, --experts, --runs and --timeout must be above 0")
    if args.experts % int(os.environ["WORLD_SIZE"]) or args.hidden % 128:
        parser.error("--experts must be a multiple of the number of ranks, and --hidden of 128")
    if not 1 <= args.top_k <= min(32, args.experts):
        parser.error(f"--top-k must be from 1 to {min(32, args.experts)}")
    return args


def main() -> int:
    args = parse_arguments()
    dist.init_process_group("gloo")
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    device, first = "cuda" if torch.cuda.is_available() else "cpu", dist.get_rank() == 0
    contenders = list(dict.fromkeys(args.contenders or [n for n in CONTENDERS if n != "gloo" or device == "cpu"]))
    shape = {"num_experts": args.experts, "hidden": args.hidden, "top_k": args.top_k}
    settings = shape | {name: getattr(args, name) for name in ("sizes", "sms", "runs", "timeout")} | {"device": device}

    cases: list[Record] = []
    for tokens, interface, contender in itertools.product(args.tokens, args.interfaces, contenders):
        if (contender, interface) == ("DeepEP", "ExpertGroup"):
            continue
        case = {"tokens": tokens, "interface": interface, "contender": contender}
        if reason := reason_to_skip(case, device):
            case |= {"status": "skipped", "reason": reason}
        else:
            if first:
                print(f"running {contender}: {interface} at {tokens} tokens", flush=True)
            prefix = f"cluster/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{len(cases)}"
            case |= run_case(settings | case | {"prefix": prefix}, store)
        cases.append(case)

    comparisons = compare_transports(cases)
    ours = [case["status"] for case in cases if case["contender"] != "DeepEP"]
    statuses = [case["status"] for case in cases]
    ok = "ok" in statuses and "wrong" not in statuses and "failed" not in ours
    ok = ok and not any(each["differing_ranks"] for each in comparisons)
    if first:
        nodes = next((case["nodes"] for case in cases if case.get("nodes")), None)
        report = {"ok": ok, "device": device, "ranks": dist.get_world_size(), "nodes": nodes, **shape}
        report |= {"contenders": contenders, "cases": cases, "comparisons": comparisons}
        print_report(report)
        sys.stdout.flush()
        if args.json:
            args.json.write_text(json.dumps(report, indent=1))
    # torchrun stops every rank once one has exited with an error.
    dist.barrier()
    dist.destroy_process_group()
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())
