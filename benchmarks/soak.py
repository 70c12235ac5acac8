"""One run of ten million real steps, in one cell with everything on: `python -m benchmarks.soak`.

A machine's speed drifts over such a time. So the run's last steps take turns with a new kernel's first.
"""

import click

from benchmarks.kernel import Execute, kernel

_BLOCK = 20_000
_TURNS = 30
# The smallest model that there is, so that ten million steps take minutes and not hours.
_SETUP = f"""
import time, torch
from benchmarks.workloads import own_memory
x, held_out, y = torch.eye(8), torch.eye(8), torch.arange(8)
model = torch.nn.Linear(8, 8, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model(x).sum().backward()
before = own_memory()
%load_ext nbmonitor
%config PlainTextFormatter.max_seq_length = 0
import nbmonitor
nbmonitor.watch(model, every=1000)

def block():
    for _ in range({_BLOCK}):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    with torch.no_grad():
        torch.nn.functional.cross_entropy(model(held_out), y)
    nbmonitor.log(dict(grown=(grown := own_memory() - before)))
    return grown
"""


def _cpu_seconds_of_a_block(execute: Execute) -> float:
    before, _, after = map(execute, ("time.process_time()", "block()", "time.process_time()"))
    return float(after - before)


@click.command()
@click.option("--steps", default=10_000_000, show_default=True)
def main(steps: int) -> None:
    with kernel() as old, kernel() as young:
        old(_SETUP)
        grown = old(f"[block() for _ in range({steps // _BLOCK})]")
        tenth = max(1, len(grown) // 10)
        peaks = (max(grown[start : start + tenth]) for start in range(0, len(grown), tenth))
        print("Growth by the tenth, in MB:", *(f"{peak / 1e6:.0f}" for peak in peaks), flush=True)

        young(f"{_SETUP}block()")  # with the imports of a first training
        turns = [(_cpu_seconds_of_a_block(old), _cpu_seconds_of_a_block(young)) for _ in range(_TURNS)]
        last, first = (sum(seconds) / _TURNS / _BLOCK * 1e6 for seconds in zip(*turns, strict=True))
        print(
            f"CPU for a step: {last:.0f} us at the end, {first:.0f} us in a new run, ratio {last / first:.3f}"
        )
        stored = old("len(nbmonitor.current_run().series('train/loss'))")
    print(f"{stored:,} of {(len(grown) + _TURNS) * _BLOCK:,} steps are stored")


if __name__ == "__main__":
    main()
