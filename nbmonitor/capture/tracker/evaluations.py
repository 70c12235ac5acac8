"""Gathers the losses that got no backward, and the model calls beside them, into evaluation points."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from nbmonitor.capture.observations import Data, Forward, LossCall, Pass, Site, Tokens
from nbmonitor.capture.sites import loops_around, names_both_splits
from nbmonitor.capture.tracker import wording
from nbmonitor.capture.tracker.pass_means import PassMeans, pass_means
from nbmonitor.capture.tracker.training import Training


@dataclass
class _Seen:
    calls: list[LossCall] = field(default_factory=list)
    forwards: list[Forward] = field(default_factory=list)


class Evaluations:
    def __init__(self, run_of: Callable[[Tokens], Training | None]) -> None:
        self._run_of = run_of
        self.latest_time = 0.0  # when evaluation last ran, which no step's time includes
        self._calls: list[LossCall] = []
        self._forwards: list[Forward] = []
        self._undecided: tuple[Training, int, list[LossCall]] | None = None
        self._peeks: dict[tuple[Training, Data], tuple[int, PassMeans] | None] = {}
        self._lossless: tuple[Training, int, str, int] | None = None
        self.add_call = self._calls.append
        self.add_forward = self._forwards.append

    def close(self, run: Training | None, *, final: bool = False) -> None:
        """A step or the cell has ended, and with it every evaluation before it."""
        calls = [call for call in self._calls if not call.differentiated]
        forwards = [forward for forward in self._forwards if not _is_training(forward.batch.of, run)]
        self._calls.clear()
        self._forwards.clear()
        if self._undecided is not None:
            (earlier_run, step, earlier), self._undecided = self._undecided, None
            self._record_without_loader(
                earlier_run, step, [call for call in earlier if not call.differentiated]
            )
        if run is None or run.ledger.last_step is None or not (calls or forwards):
            return
        loose = self._record_passes(run, calls, forwards)
        if any(call.has_graph for call in loose) and not final:
            # One of them may yet get its backward, as a generator's loss does after the discriminator's step.
            self._undecided = (run, run.ledger.last_step, loose)
        else:
            self._record_without_loader(run, run.ledger.last_step, loose)

    def close_pass(self, run: Training | None, ended: Pass) -> None:
        if _is_training(ended, run):
            return
        calls = [call for call in self._calls if call.batch is not None and call.batch.of is ended]
        forwards = [forward for forward in self._forwards if forward.batch.of is ended]
        if any(call.has_graph and not call.differentiated for call in calls) and ended.data.trained_on:
            return  # losses that may be added up for one backward after the loop
        self._calls[:] = [call for call in self._calls if call.batch is None or call.batch.of is not ended]
        self._forwards[:] = [forward for forward in self._forwards if forward.batch.of is not ended]
        if run is not None and run.ledger.last_step is not None:
            self._record_passes(run, calls, forwards)

    def close_without_loader(self, run: Training | None, reader: Site = ()) -> None:
        """Close what came from no loader, unless the code at `reader` is still inside its loop."""
        loose = [call for call in self._calls if call.batch is None and not call.has_graph]
        if run is None or run.ledger.last_step is None or not loose:
            return
        if (loops_around(loose[-1].site) - run.sets.loops).isdisjoint(loops_around(reader)):
            self._calls[:] = [call for call in self._calls if call.batch is not None or call.has_graph]
            self._record_without_loader(run, run.ledger.last_step, loose)

    def _record_passes(self, run: Training, calls: list[LossCall], forwards: list[Forward]) -> list[LossCall]:
        """Record each loader's pass, and return the calls that belong to none."""
        passes: dict[Pass, _Seen] = defaultdict(_Seen)
        loose = []
        for call in calls:
            if call.batch is None:
                loose.append(call)
            elif not _is_training(call.batch.of, run):
                passes[call.batch.of].calls.append(call)
            elif call.site and call.rows not in (call.batch.samples, run.sets.latest_rows):
                loose.append(
                    replace(call, batch=None)
                )  # in mid-epoch, and too big or small to be on that batch
        for forward in forwards:
            passes[forward.batch.of].forwards.append(forward)
        for walked, seen in passes.items():
            self._record_pass(run, walked, seen)
        return loose

    def _record_pass(self, run: Training, walked: Pass, seen: _Seen) -> None:
        if walked.differentiated:
            if not walked.data.trained_on or not run.sets.trains_on(walked.data):
                run.ledger.explain_absence("val/top1", wording.TOOK_GRADIENTS)
            return
        if seen.forwards:
            models = {forward.parameters for forward in seen.forwards}
            owners = {owner for parameters in models if (owner := self._run_of(parameters))}
            if not owners:
                run.ledger.explain_absence("val/loss", wording.OTHER_MODEL)
                return
            run = run if run in owners else owners.pop()
        step, means = run.ledger.last_step or 0, pass_means(seen.calls, seen.forwards)
        self.latest_time = max(self.latest_time, means.time)
        batches = {call.batch for call in seen.calls if call.batch} | {each.batch for each in seen.forwards}
        key = (run, walked.data)
        if len(batches) == 1 and walked.length != 1 and not (walked.exhausted and walked.batches == 1):
            # One batch is a peek, unless the loop never evaluates more of this set and does so again.
            earlier = self._peeks.setdefault(key, (step, means))
            if earlier is None or earlier[0] == step:
                return
            if earlier[0] >= 0:
                _record(run, earlier[0], run.sets.name_of_loader(walked.data), earlier[1])
                self._peeks[key] = (-1, means)
        else:
            self._peeks[key] = None
        if means.values:
            name = run.sets.name_of_loader(walked.data)
            samples = sum(batch.samples or 0 for batch in batches)
            self._lossless = None if seen.calls else (run, step, name, samples)
        else:
            name = "train_eval" if run.sets.trains_on(walked.data) else "val"
        _record(run, step, name, means)

    def _record_without_loader(self, run: Training, step: int, calls: list[LossCall]) -> None:
        groups: dict[tuple[Site, bool], list[LossCall]] = defaultdict(list)
        for call in calls:
            # Any other loss function is no measure of this model, or not the one that its curve shows.
            if (call.kind, call.classes) in run.sets.loss_kinds or (
                not run.sets.loss_kinds and run.ledger.status == "running"
            ):
                groups[call.site, run.sets.is_training_data(call)].append(call)
        held_out = sum(not is_trained for _, is_trained in groups)
        for (site, is_trained), group in groups.items():
            means = pass_means(group, [])
            self.latest_time = max(self.latest_time, means.time)
            if is_trained:
                _record(run, step, "train_eval", means)
            elif self._lossless and self._lossless[:2] == (run, step) and self._lossless[3] == group[0].rows:
                # One loss over the outputs that a pass has gathered. That pass has given the accuracy.
                means.values = {"loss": means.values["loss"]}
                _record(run, step, self._lossless[2], means)
            elif len(groups) == held_out and len(group) > 1 and _walks_several_sets(site, run):
                run.ledger.explain_absence("val/loss", wording.MIXED_SETS)
            else:
                _record(run, step, run.sets.name_without_loader(group[0], alone=held_out == 1), means)


def _is_training(walked: Pass, run: Training | None) -> bool:
    return walked.differentiated and (
        run is None or walked is run.epochs.current or run.sets.trains_on(walked.data)
    )


def _walks_several_sets(site: Site, run: Training) -> bool:
    """One loop of its own walks batches. A second, or a mention of two splits, likely walks sets."""
    loops = loops_around(site) - run.sets.loops
    return len(loops) > 1 or any(names_both_splits(code) for code, _ in loops)


def _record(run: Training, step: int, prefix: str, means: PassMeans) -> None:
    for metric, reason in means.reasons.items():
        run.ledger.explain_absence(f"{prefix}/{metric}", reason)
    for metric in means.values:
        text = wording.describe_evaluation(prefix, metric, kind=means.kind, paired=means.paired)
        run.ledger.describe(f"{prefix}/{metric}", text, inferred=means.paired and metric != "loss")
    if means.values and means.train_mode and prefix != "train_eval":
        run.suspicions.tell_once(means.train_mode)
    if means.values:
        run.ledger.add(
            step, means.time, {f"{prefix}/{metric}": value for metric, value in means.values.items()}
        )
        if run.ledger.status != "running":  # an earlier run, which nobody else would flush
            run.ledger.flush()
