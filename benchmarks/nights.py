"""Benchmark training runs under faults, against Flower, and with many cells. Prints one line of JSON.

All traffic is on loopback, under TLS.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from round_timing import compare_with_flower, measure_scaling

BENCHMARKS = ("faults", "flower", "cells")


def measure_fault_tolerance(
    work_directory: Path, fault_count: int, seed: int, backbone: Path | None
) -> dict[str, Any]:
    """Inject `fault_count` faults into a plant, and return the audit's counts."""
    # The other benchmarks' client processes import this script too, and must not load PyTorch.
    from dev_support.fault_injection.runner import run_fault_injection

    result = run_fault_injection(work_directory, fault_count, seed, backbone)
    return {
        "faults": result.fault_counts.total(),
        "lost_labels": result.lost_label_count,
        "hung_nights": result.hung_run_count,
        "corrupt_models": result.corrupted_model_count,
        "foreign_versions": result.foreign_version_count,
        "wrong_aggregates": result.wrong_aggregate_count,
        "aggregates": result.aggregate_count,
        "labels": result.label_count,
        "models_checked": result.checked_model_count,
        "nights": result.run_counts,
        "kinds": {kind.value: count for kind, count in result.fault_counts.items()},
    }


def run_benchmark(name: str, arguments: argparse.Namespace, work_directory: Path) -> dict[str, Any]:
    """Run the benchmark `name`, one of `BENCHMARKS`, and return its metrics."""
    if name == "faults":
        return measure_fault_tolerance(work_directory, arguments.faults, arguments.seed, arguments.backbone)
    if name == "flower":
        return compare_with_flower(work_directory, arguments.flower, arguments.runtimes)
    return measure_scaling(work_directory, arguments.cells)


def parse_arguments() -> argparse.Namespace:
    """Parse and validate the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "benchmarks", nargs="*", metavar="PART", help=f"any of {', '.join(BENCHMARKS)} (default: all)"
    )
    parser.add_argument("--faults", type=int, default=200, help="faults: the number of faults to inject")
    parser.add_argument("--seed", type=int, default=0, help="faults: the seed of the schedule")
    parser.add_argument("--backbone", type=Path, help="faults: a checkpoint (default: a tiny random one)")
    parser.add_argument("--cells", type=int, default=1000, help="cells: the size of the largest plant")
    parser.add_argument(
        "--flower", metavar="PYTHON", help="flower: an interpreter that has flwr (default: this one)"
    )
    parser.add_argument(
        "--runtimes", nargs="+", default=["superlink", "legacy"], help="flower: the runtimes to time"
    )
    arguments = parser.parse_args()
    for name in arguments.benchmarks:
        if name not in BENCHMARKS:
            parser.error(f"PART must be one of {', '.join(BENCHMARKS)}; got {name!r}")
    return arguments


def main() -> None:
    """Run each selected benchmark in a temporary directory, and print their merged metrics."""
    arguments = parse_arguments()
    metrics: dict[str, Any] = {}
    for name in arguments.benchmarks or BENCHMARKS:
        with tempfile.TemporaryDirectory(prefix="cefhri-") as work_directory:
            metrics |= run_benchmark(name, arguments, Path(work_directory))
    print(json.dumps(metrics))


if __name__ == "__main__":
    main()
