"""Times our kernels beside the roof and every peer that is installed."""

import argparse
import contextlib
import importlib.metadata
import multiprocessing
import os
import queue
import shlex
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from benchmarks import cases, measure, report
from benchmarks.cases import Case
from benchmarks.contenders import FRAMEWORKS

_PACKAGES = ("jax", "flax", "torch", "triton", "liger-kernel", "tokamax", "jax-triton")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    cases.add_argument(parser)
    parser.add_argument(
        "--contenders", nargs="+", choices=list(FRAMEWORKS), default=list(FRAMEWORKS)
    )
    parser.add_argument("--workers", type=int, default=1, help="processes that compile at once")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args()
    suites = cases.parse(parser, options.cases)

    # The workers, and PyTorch within each, share the card.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(ProcessPoolExecutor(1, spawn))
            for _ in range(max(options.workers, 1))
        ]
        if not all(started.result() for started in [w.submit(measure.has_gpu) for w in workers]):
            sys.exit("The benchmark needs an NVIDIA GPU and a CUDA extra, and JAX finds no GPU.")
        prepared = _prepare(list(suites), options.contenders, workers)
        run = workers[0].submit(measure.describe).result()
        run |= {
            "command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
            "versions": _versions(),
            "cases": [],
        }
        for case in tqdm(suites, "timing"):  # One at a time, once nothing else uses the card.
            worker, failures = prepared[case]
            times, untimed = worker.submit(measure.time, case).result()
            run["cases"].append(
                report.entry(case, suites[case], times, failures | untimed, run["roof_tb_per_s"])
            )
            report.save(run, options.out)
    print(report.write(run, options.out))
    if any(report.OURS in row["failures"] for row in run["cases"]):
        sys.exit("pallasnorm failed a case.")


def _prepare(
    chosen: list[Case], contenders: list[str], workers: list[ProcessPoolExecutor]
) -> dict[Case, tuple[ProcessPoolExecutor, dict[str, str]]]:
    """Gives each case to the next idle worker, which keeps what it has compiled."""
    idle: queue.SimpleQueue[ProcessPoolExecutor] = queue.SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def prepare(case: Case) -> tuple[ProcessPoolExecutor, dict[str, str]]:
        worker = idle.get()
        try:
            return worker, worker.submit(measure.prepare, case, contenders).result()
        finally:
            idle.put(worker)

    chosen = sorted(chosen, key=lambda case: -case.shape[-1])  # The slowest to compile come first.
    with ThreadPoolExecutor(len(workers)) as threads:
        done = tqdm(threads.map(prepare, chosen), "compiling and checking", total=len(chosen))
        return dict(zip(chosen, done, strict=True))


def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


if __name__ == "__main__":
    main()
