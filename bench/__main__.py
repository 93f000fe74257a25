"""Races Strop against its peers, on Linux. Only ratios within one run are comparable.

Columns:
  Median, p50   the median over rounds of a round's median latency
  Spread        the interquartile range of the rounds' medians, relative to the median
  First result  from the built eager model to the first output; imports excluded, caches cold
  Peak          the process's resident memory above its imports, with the eager model and the
                conversion, but without the compilers that it starts; on a GPU, torch's memory there
  Max error     the largest difference from eager in fp32 on the CPU, relative to the output's
                largest value

A share of a peak is above 100% where Strop skips some of eager's work, or weights fit in a cache.
On a GPU a call's time includes the wait for its work, and TF32 is off.
"""

import argparse
import dataclasses
import os
from pathlib import Path

import torch

from bench.harness import avx2, limits
from bench.harness.contestants import CONTESTANTS, CUDA_GRAPHS, HALF_WEIGHTS, ON_CUDA
from bench.harness.job import DTYPES, Setup
from bench.harness.race import race
from bench.harness.report import Machine, Table, to_json
from bench.workloads import FURTHER, INFERENCE, TRAINING


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, found {text}")
    return int(text)


def counts(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def names(text: str) -> list[str]:
    return list(dict.fromkeys(text.split(",")))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workloads", nargs="*", help=f"default: {' '.join(INFERENCE)}; also {' '.join(FURTHER)}")
    add("--train", action="store_true", help=f"time forward and backward: {' '.join(TRAINING)}")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="default: cpu")
    add("--dtype", choices=DTYPES, default="fp32", help="of the model; autocast is to bf16")
    add(
        "--matmul-precision",
        choices=("highest", "high", "medium"),
        default="highest",
        help="of Strop's fp32",
    )
    add("--avx2", action="store_true", help="hold every contestant to AVX2, or leave it out")
    add("--only", type=names, help=f"default: those for the device, of {','.join(CONTESTANTS)}")
    add("--rounds", type=positive, default=10, help="turns for each contestant (default: 10)")
    add("--seconds", type=positive, default=10, help="for all turns of a workload (default: 10)")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="default: all cores")
    add("--callers", type=counts, metavar="N,M", help="measure throughput with N calling threads")
    add("--json", type=Path, metavar="FILE", help="also write the results, round by round, here")
    args = parser.parse_args()
    args.known = TRAINING if args.train else INFERENCE | FURTHER
    usual, suited = TRAINING if args.train else INFERENCE, CONTESTANTS.keys() - {CUDA_GRAPHS}
    if args.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("--device cuda: torch finds no GPU")
        if args.avx2 or args.callers or args.matmul_precision != "highest":
            parser.error("--avx2, --callers and --matmul-precision are for the CPU")
        if strangers := set(args.only or ()) & CONTESTANTS.keys() - set(ON_CUDA):
            parser.error(f"{min(strangers)} runs only on the CPU")
        # Strop's feature transforms are for the CPU.
        args.known = {name: each for name, each in args.known.items() if not each.strop_model}
        suited = set(ON_CUDA)
    args.workloads = args.workloads or [name for name in usual if name in args.known]
    args.only = args.only or [name for name in CONTESTANTS if name in suited]
    if args.train and args.callers:
        parser.error("--callers is for inference")
    if args.avx2 and not avx2.is_available():
        parser.error("--avx2: this processor has no AVX2")
    for chosen, known in ((args.workloads, args.known), (args.only, CONTESTANTS)):
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"unknown name {unknown[0]!r}; expected one of {', '.join(known)}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: no folder {args.json.parent}")
    return args


def main() -> None:
    args = parse_arguments()
    is_half = args.dtype in ("bf16", "fp16")
    contestants = [CONTESTANTS[name] for name in args.only if is_half or name != HALF_WEIGHTS]
    precision = f' at "{args.matmul_precision}"' * (args.matmul_precision != "highest")
    machine = Machine.describe(
        args.threads, args.dtype + precision, args.train, args.avx2, args.device
    )
    print(machine.markdown(), flush=True)
    peak, shares, tables = None, None, []
    if args.device == "cpu":
        peak = limits.of_machine(args.threads, avx2.ARCHITECTURE if args.avx2 else "native")
        print(f"Peaks: {peak.flops / 1e9:.0f} GFLOP/s, {peak.bytes / 1e9:.1f} GB/s", flush=True)
    for name in args.workloads:
        workload = dataclasses.replace(args.known[name], dtype=args.dtype)
        if peak:
            work = limits.of_workload(workload)
            shares = limits.Amounts(work.flops / peak.flops, work.bytes / peak.bytes)
        for callers in args.callers or [None]:
            setup = Setup(args.threads, callers or 1, args.matmul_precision, args.avx2, args.device)
            results = race(workload, contestants, setup, args.rounds, args.seconds)
            tables.append(Table(name, callers, results, shares))
            print(f"\n{tables[-1].markdown()}", flush=True)
            if args.json:  # After every race, so that an interrupted run keeps what it measured.
                args.json.write_text(to_json(machine, tables))


if __name__ == "__main__":
    main()
