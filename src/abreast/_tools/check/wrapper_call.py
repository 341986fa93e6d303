"""Everything that is wrong with one call of a wrapper.

Causes are found by experiment: a suspected fault is repaired and the call is run again. What helps is reported, and
stays repaired, so that the next fault shows.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from abreast._base.frames import is_users
from abreast._simulator.machine import CannotSimulate
from abreast._tools.check.causes import from_trials, lost_state, shared_state
from abreast._tools.check.causes.races import Races
from abreast._tools.check.findings import Kind
from abreast._tools.check.replay.argument_repairs import Repair, Way, nodes
from abreast._tools.check.replay.autograd_walks import nodes_behind
from abreast._tools.check.replay.closeness import is_close
from abreast._tools.check.replay.cross_row_operators import How
from abreast._tools.check.replay.output_differences import Verdict
from abreast._tools.check.replay.source_spots import Spot, finding
from abreast._tools.check.replay.trial import Options, Symptoms, Trial, WrapperCall
from abreast._torch.modes import python_function

_MOST_EXPERIMENTS = 40


@dataclass
class Site:
    """What is known about one line's calls of one wrapper."""

    options: Options = field(default_factory=Options)
    calls: int = 0
    searched: set[Symptoms] = field(default_factory=set)
    has_checked_gradients: bool = False
    races: Races = field(default_factory=Races)


class Inquiry:
    def __init__(self, call: WrapperCall, site: Site) -> None:
        self._call, self._site = call, site
        self._findings = call.examiner.findings
        self._latest: Trial | None = None
        self._trials: list[Trial] = []

    def close(self) -> None:
        """Trials refer to themselves, and hold the activations of whole passes."""
        while self._trials:
            vars(self._trials.pop()).clear()

    def conclude(self) -> Trial:
        """Returns a trial whose pass on one device was the last thing to run, so the program can go on from it."""
        call, site = self._call, self._site
        self._repair(call.arguments.certain())
        trial = self._run_replicas(site.options)
        if trial.asked_for_parameters and not site.options.has_parameters:
            trial = self._with_parameters(trial)
        if call.examiner.lost.of(call.model):
            trial = self._with_state(trial)
        if any(each.kind is Kind.UNCUT_ARGUMENT for each in trial.strays):
            self._findings.add(*trial.strays)
            self._repair(Repair(Way.INSIDE, (path,)) for path in call.arguments.objects())
            trial = self._run_replicas(site.options)
        if private := site.races.behind_failure(trial):
            site.options = site.options._replace(private=(*site.options.private, *private))
            trial = self._run_replicas(site.options)
        self._run_one_device(trial)
        if any(trial.symptoms) or any(each.is_one_per_replica for each in trial.outputs):
            site.options = site.options._replace(is_traced=True)
            if not trial.is_traced:
                self.close()
                trial = self._run(site.options)
            trial = self._search(trial)
        elif not site.has_checked_gradients:
            self._check_gradients(trial)
        if site.races.search(trial) or self._latest is not trial:
            trial = self._run(site.options)
        if any(shared_state.leftovers(trial)):
            trial.find_unrepeatable()
        self._report(trial)
        return trial

    def _repair(self, repairs: Iterable[Repair]) -> None:
        for repair in [each for each in repairs if each not in self._site.options.repairs]:
            if repair.way is Way.WHOLE:
                self._findings.add(from_trials.of_scalar(repair, self._call))
            self._site.options = self._site.options._replace(repairs=(*self._site.options.repairs, repair))

    def _run_replicas(self, options: Options) -> Trial:
        trial = self._latest = Trial(self._call, options)
        self._trials.append(trial)
        trial.run_replicas()
        if isinstance(trial.first_error, CannotSimulate):
            raise trial.first_error
        return trial

    def _run_one_device(self, trial: Trial) -> Trial:
        self._latest = trial
        return trial.run_one_device()

    def _run(self, options: Options) -> Trial:
        return self._run_one_device(self._run_replicas(options))

    def _with_parameters(self, trial: Trial) -> Trial:
        """Some libraries ask for parameters, find none, and manage."""
        repaired = self._run_replicas(self._site.options._replace(has_parameters=True))
        gets_further = trial.returned is None and repaired.progress > trial.progress
        if not gets_further and is_close(trial.returned, repaired.returned, trial.tolerance):
            return trial
        origins, has_crashed = self._call.examiner.origins, trial.returned is None
        effect = (
            f"This raises {trial.crash}" if has_crashed else "There is no error, but the result is not one device's."
        )
        for spot, module, asker in trial.asked_for_parameters[-1:] if has_crashed else trial.asked_for_parameters:
            self._findings.add(
                finding(
                    Kind.EMPTY_PARAMETERS,
                    spot or origins.made(self._call.model) or self._call.spot,
                    "parameters",
                    f"`parameters()` is empty in a replica of {type(module).__name__}",
                    f"A replica holds its weights as plain tensors, and {asker} asks for them. {effect}",
                    "name a weight, as in `self.layer.weight`, or take the dtype and device from an input."
                    if spot
                    else "a library asks for them, so use `abreast run`, or a release of it that does not.",
                )
            )
        self._site.options = repaired.options
        return repaired

    def _with_state(self, trial: Trial) -> Trial:
        """Run one device with and without what earlier calls assigned. A cache is filled again as it was."""
        call, lost = self._call, self._call.examiner.lost
        assignments, outcomes = lost.of(call.model), []
        for is_stale in (False, True):
            try:
                output = trial.run_one_device(is_stale=is_stale).output
            except Exception:
                if not is_stale:
                    raise
                output = None
            outcomes.append((output, [each.mapping.get(each.name) for each in assignments]))
        (fresh_output, fresh_values), (stale_output, stale_values) = outcomes
        growing = [
            each
            for each, fresh, stale in zip(assignments, fresh_values, stale_values, strict=True)
            if not is_close(fresh, each.fresh, 0) and not is_close(fresh, stale, trial.tolerance)
        ]
        if not growing and is_close(stale_output, fresh_output, trial.tolerance):
            return trial
        lost.report(growing or assignments, "So every call starts from the same one.")
        call.snapshot.restore()
        call.take_snapshot()
        return self._run_replicas(trial.options)

    def _search(self, trial: Trial) -> Trial:
        site, arguments = self._site, self._call.arguments
        if not any(trial.symptoms) or trial.symptoms in site.searched:
            return trial
        site.searched.add(trial.symptoms)
        best, steps, budget = trial, [], iter(range(_MOST_EXPERIMENTS))
        while any(best.symptoms):
            candidates = itertools.chain(arguments.candidates(), arguments.last_resorts())
            new = (each for each in candidates if self._is_worth_trying(each, best))
            outcomes = ((each, self._experiment(best, each)) for each, _ in zip(new, budget, strict=False))
            advanced = None
            for repair, after in outcomes:
                if _helps(repair, best, after):
                    break
                if best.returned is None and after.progress > best.progress and advanced is None:
                    advanced = repair, after  # it may have met a second fault
            else:
                if advanced is None:
                    break
                repair, after = advanced
            steps.append((repair, best))
            best = after
        if best.returned is None:
            return trial
        self._findings.add(*(from_trials.of_repair(repair, before) for repair, before in steps))
        site.options = best.options
        site.searched.add(best.symptoms)
        return best

    def _is_worth_trying(self, repair: Repair, trial: Trial) -> bool:
        if any(set(repair.paths) & set(each.paths) for each in trial.options.repairs):
            return False
        if trial.returned is None:
            # Row numbers that reach outside a shard would fit again, but the batch would no longer be divided.
            return not (repair.paths == (self._call.arguments.leading,) and isinstance(trial.first_error, IndexError))
        mixers, arguments = trial.mixers(), self._call.arguments
        if repair.way is Way.ALL_ALONG:
            # A mean over the batch is exact if another axis is cut instead, which is no cure.
            return not any(each.is_about_batch for each in mixers)
        if repair.way is Way.WHOLE and all(arguments.sizes[path] == arguments.rows for path in repair.paths):
            # Nor is it one to hand over a whole batch, so that a statistic of it comes out right.
            is_batch = repair.paths == (arguments.leading,) or any(each.how is not How.MIXES for each in mixers)
            return trial.symptoms.loses_rows or not is_batch
        return True

    def _experiment(self, trial: Trial, repair: Repair) -> Trial:
        after = self._run_replicas(trial.options._replace(repairs=(*trial.options.repairs, repair)))
        return after if after.returned is None else self._run_one_device(after)

    def _check_gradients(self, trial: Trial) -> None:
        """Where outputs agree, gradients may still differ: through Python code in backward, or `detach`."""
        outputs = [each for _, each in nodes(trial.output) if isinstance(each, Tensor)]
        given = [each.grad_fn for each in self._call.arguments.tensors.values()]
        functions = [each for each in map(_backward_of, nodes_behind(outputs, given)) if each is not None]
        has_own_code = functions or trial.alone.hooks_tensors is not None
        if not has_own_code and (
            trial.is_random or not trial.alone.detaches or not any(each.requires_grad for each in outputs)
        ):
            return
        self._site.has_checked_gradients = True
        probe = self._run(trial.options._replace(with_gradients=True, is_traced=not has_own_code))
        self._findings.add(*(in_hooks := list(shared_state.of_leftovers(probe))))
        if (
            len(probe.gradients) == 2
            and not is_close(probe.gradients[0], probe.gradients[1], 10 * probe.tolerance)
            and not in_hooks
        ):
            mixers = probe.mixers([each for _, each in nodes(probe.output) if isinstance(each, Tensor)])
            suspects = [trial.alone.hooks_tensors, *functions, *(each.spot for each in mixers), trial.alone.detaches]
            spot = next(filter(None, suspects), self._call.spot)
            if not is_users(spot.code.co_filename):
                spot = self._call.spot
            why = (
                "The outputs are one device's and the gradients are not, so this code makes a row's gradient "
                "depend on other rows."
            )
            fix = "treat each row by itself, or apply this to the wrapper's output. `abreast run` needs no change here."
            self._findings.add(
                finding(Kind.GRADIENT_PER_SHARD, spot, None, "this sees one shard's gradient at a time", why, fix)
            )

    def _report(self, trial: Trial) -> None:
        examiner = self._call.examiner
        self._findings.add(*(each for each in trial.strays if not self._site.races.explains(each)))
        arguments, cards = self._call.arguments, len(self._call.wrapper.device_ids)
        if rows := arguments.rows if trial.is_starved else examiner.loaders.starving_batch(arguments, cards):
            self._findings.add(from_trials.of_short_batch(trial, rows))
        if trial.returned is None:
            self._findings.add(from_trials.of_crash(trial))
            return
        shared = [*shared_state.of_leftovers(trial), *lost_state.of_rebound_tensors(trial)]
        self._findings.add(*shared)
        written = lost_state.of_written_tensors(trial, self._site.races.reported)
        for argument, found in (*written, *lost_state.of_filled_arguments(trial)):
            if argument is None:
                self._findings.add(found)
            else:
                examiner.if_read[argument] = found
        self._findings.add(*from_trials.of_shared_draws(trial))
        explained = bool(shared or trial.strays)
        self._findings.add(
            *(each for each in from_trials.of_outputs(trial) if not (explained and each.kind is Kind.OUTPUT_DIFFERS))
        )
        examiner.lost.note(trial)


def _backward_of(node: Any) -> Spot | None:
    code = getattr(getattr(python_function(node), "backward", None), "__code__", None)
    return None if code is None else Spot.defining(code)


def _helps(repair: Repair, before: Trial, after: Trial) -> bool:
    was, now = before.symptoms, after.symptoms
    if after.returned is None or (now.repeated > was.repeated and not was.crashes):
        return False
    rows = before.call.arguments.rows
    if len(after.passes) == 1 < len(before.passes):
        return False  # it divides nothing
    if any(each.verdict is Verdict.COMBINES and rows in each.whole.shape[:1] for each in after.outputs):
        return False  # it divides a product along its inner axis
    if repair.paths == (before.call.arguments.leading,) and any(now[:4]) and after.mixers() == []:
        return False
    if now != was:
        return now < was
    # Another fault may keep the outputs apart.
    arguments = before.call.arguments
    is_odd = repair.way is Way.BY_ITEM or any(arguments.sizes.get(path) != arguments.rows for path in repair.paths)
    return is_odd and len(after.mixers()) < len(before.mixers())
