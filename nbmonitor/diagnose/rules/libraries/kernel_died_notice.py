from nbmonitor.diagnose.failure import Failure
from nbmonitor.diagnose.rule import Finding, Role, rule
from nbmonitor.store.cards import Fix

_NOTICES = (
    r"[Kk]ernel (?:for .{1,300}? )?appears to have died|DeadKernelError|Kernel died, restarting",
    r"The Kernel crashed while executing code|Your session crashed for an unknown reason",
    r"The kernel (?:has )?died\b|Kernel died while waiting for|as kernel process died",
)


@rule(
    "kernel-died",
    role=Role.AFTERMATH,
    echo_of=("native-crash", "host-out-of-memory"),
    cues=("appears to have died", "Kernel crashed", "Kernel died"),
)
def kernel_died_notice(failure: Failure) -> Finding | None:
    """Pasted text gets this card for the notice of Jupyter, VS Code or Colab.

    The notice does not say why, so any other known error in the text gets the card instead.
    """
    clue = failure.find(*_NOTICES)
    if clue is None:
        return None
    return Finding(
        clue=clue,
        title="The kernel died",
        cause="This notice does not say why. Most often the system killed it for lack of memory, or compiled "
        "code crashed.",
        fixes=[
            Fix("Look for its last words in the terminal that runs Jupyter, or in the runtime's log."),
            Fix(
                "Run it again under nbmonitor. After a death, the next load shows the stack and the memory.",
                "%load_ext nbmonitor",
            ),
        ],
    )
