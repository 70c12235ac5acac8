"""Says at once that an optimizer has stepped. A process that is about to die cannot wait for the tracker."""

from collections.abc import Callable
from time import perf_counter

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbmonitor.capture.seams.tap import never_compiled


def after_each_step(listener: Callable[[float], None]) -> Callable[[], None]:
    """The listener gets the time. It must neither raise nor call Python code. Return what removes it."""

    @never_compiled
    def hook(optimizer: object, args: object, kwargs: object) -> None:
        if not is_dynamo_compiling():
            listener(perf_counter())

    never_compiled(listener)
    return register_optimizer_step_post_hook(hook).remove
