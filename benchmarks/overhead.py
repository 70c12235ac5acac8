"""What capture costs. `docs/performance.md` has the method and the current figures."""

import compileall
from pathlib import Path
from statistics import fmean, median, stdev

import click

from benchmarks.kernel import Execute, kernel

_IMPORTS = "import time\nfrom benchmarks.workloads import *"
_TINY_ROUNDS = {"tiny_mlp": 60, "tiny_mlp_with_loader": 20}
_TINY_STEPS = 5000
# About a minute each.
_LONG_WORKLOADS = {
    "convolutional net": ("convolutional_net", 2500, ""),
    "transformer": ("transformer", 1000, ""),
    "convolutional net, with a penalty in its loss": ("convolutional_net", 2500, "penalty=1e-4"),
}


def _clocked(execute: Execute, code: str) -> tuple[float, float]:
    """Wall and CPU seconds of the whole process, read from the cells around this one."""
    clocks = "time.perf_counter(), time.process_time()"
    before, _, after = execute(clocks), execute(code), execute(clocks)
    return after[0] - before[0], after[1] - before[1]


def load() -> None:
    compileall.compile_dir(Path(__file__).parents[1] / "nbmonitor", quiet=1)  # as pip does
    for when, first in (("before torch", ""), ("after torch", "import torch")):
        seconds = []
        for _ in range(5):
            with kernel() as execute:
                execute(f"import time\n{first}")
                seconds.append(
                    execute("t = time.perf_counter()\n%load_ext nbmonitor\ntime.perf_counter() - t")
                )
        print(f"%load_ext {when}: {median(seconds) * 1e3:.0f} ms")


def tiny() -> None:
    for workload, count in _TINY_ROUNDS.items():
        rounds = []
        with kernel() as execute:
            execute(f"{_IMPORTS}\nworkload = {workload}()")
            for _ in range(count + 1):
                bare = _clocked(execute, f"train(workload, {_TINY_STEPS})")
                execute("%load_ext nbmonitor")
                ours = _clocked(execute, f"train(workload, {_TINY_STEPS})")
                execute("%unload_ext nbmonitor")
                rounds.append(
                    (bare, ours, _clocked(execute, f"train_with_tensorboard(workload, {_TINY_STEPS})"))
                )
        for clock, name in enumerate(("wall", "CPU")):
            # The first round warms up.
            steps = [[times[clock] / _TINY_STEPS * 1e6 for times in each] for each in rounds[1:]]
            added, theirs = (fmean(step[which] - step[0] for step in steps) for which in (1, 2))
            error = stdev(step[1] - step[0] for step in steps) / count**0.5
            print(
                f"{workload}, {name}: bare {fmean(step[0] for step in steps):.0f} us a step, "
                f"nbmonitor +{added:.0f} us, TensorBoard +{theirs:.0f} us, "
                f"ratio {added / theirs:.3f} (standard error {error / theirs:.3f})"
            )


def long() -> None:
    for name, (workload, steps, options) in _LONG_WORKLOADS.items():
        with kernel() as execute:
            execute(f"{_IMPORTS}\nfrom benchmarks import stopwatch\nstopwatch.install()\n%load_ext nbmonitor")
            execute(f"train(tiny_mlp(), 100)\nworkload = {workload}()")
            before = execute("stopwatch.seconds()")
            wall, cpu = _clocked(execute, f"train(workload, {steps}, {options})")
            after = execute("stopwatch.seconds()")
            scored = execute("import nbmonitor\nlen(nbmonitor.current_run().series('train/top1'))")
        inside, beside = ((end - start) / cpu for start, end in zip(before, after, strict=True))
        print(
            f"{name}: {wall / steps * 1e3:.0f} ms a step, {inside + beside:.2%} ours ({inside:.2%} on the "
            f"training thread, {beside:.2%} beside it), {scored} of {steps} steps scored"
        )


def memory() -> None:
    with kernel() as execute:
        execute(f"{_IMPORTS}\nworkload = tiny_mlp()\ntrain(workload, 1000)")
        before = execute("own_memory()")
        execute("%load_ext nbmonitor")
        execute("train(workload, 1_000_000)")
        grown = execute("own_memory()") - before
        points = execute("import nbmonitor\nlen(nbmonitor.current_run().series('train/loss'))")
    print(f"{points:,} steps: the kernel grew by {grown / 1e6:.0f} MB")


_PARTS = {part.__name__: part for part in (load, tiny, long, memory)}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(_PARTS)))
def main(parts: tuple[str, ...]) -> None:
    for name in parts or _PARTS:
        _PARTS[name]()


if __name__ == "__main__":
    main()
