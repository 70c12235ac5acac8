from typing import NamedTuple

from nbmonitor.diagnose.live_rule import Verdict, live_rule
from nbmonitor.diagnose.wording import clipped
from nbmonitor.store.cards import Fix


class RankFailure(NamedTuple):
    rank: int
    message: str
    location: str | None = None


@live_rule("rank-failed")
def rank_failed(failure: RankFailure) -> Verdict:
    """One rank of a distributed job failed, with an error that no other card explains.

    The other ranks then lose their connection or wait in vain, and their tracebacks bury the one that
    matters. This card points to it, and offers no guess about the error itself.
    """
    first_line = failure.message.partition("\n")[0]
    return Verdict(
        severity="error",
        title=f"Rank {failure.rank} failed with {clipped(first_line, 100)}",
        location=failure.location,
        evidence={"Message": clipped(failure.message, 1000)},
        cause="This is the rank's own error. Timeouts and closed connections on other ranks follow from it.",
        fixes=[
            Fix(f"Read the traceback of rank {failure.rank}. If one process can show the error, debug it so.")
        ],
    )
