"""One run of ten million real steps, in one cell with everything on: `python -m benchmarks.soak`."""

from statistics import median

import click

from benchmarks.kernel import kernel

_BLOCK = 20_000
_CELL = """
def block(steps, optimizer):
    started = time.process_time()
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return (time.process_time() - started) / steps

marks = []
for _ in range({blocks}):
    ours = block({block}, optimizer)
    with torch.no_grad():
        torch.nn.functional.cross_entropy(model(held_out), y)
    nbmonitor.log(dict(blocks=len(marks)))
    with nbmonitor.paused():
        bare = block({block} // 20, optimizer)
    marks.append((ours / bare, own_memory() - before))
marks
"""
# The smallest model that there is, so that ten million steps take minutes and not hours.
_SETUP = """
import time, torch
x, held_out, y = torch.eye(8), torch.eye(8), torch.arange(8)
model = torch.nn.Linear(8, 8, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model(x).sum().backward()
from benchmarks.workloads import own_memory
before = own_memory()
%load_ext nbmonitor
%config PlainTextFormatter.max_seq_length = 0
import nbmonitor
nbmonitor.watch(model, every=1000)
"""


@click.command()
@click.option("--steps", default=10_000_000, show_default=True)
def main(steps: int) -> None:
    with kernel() as execute:
        execute(_SETUP)
        marks = execute(_CELL.format(blocks=steps // _BLOCK, block=_BLOCK))
        stored = execute("len(nbmonitor.current_run().series('train/loss'))")
    tenth = max(1, len(marks) // 10)
    for name, part in (("first", marks[:tenth]), ("last", marks[-tenth:])):
        print(
            f"The {name} tenth: {median(ratio for ratio, _ in part):.3f} times the CPU of a paused step, "
            f"and the kernel has grown by {max(grown for _, grown in part) / 1e6:.0f} MB"
        )
    print(f"{stored:,} steps are stored")


if __name__ == "__main__":
    main()
