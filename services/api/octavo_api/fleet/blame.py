"""Finding the request that crashes its replicas, and no other. docs/reliability.md has the rules."""

from collections import defaultdict
from collections.abc import Sequence

from octavo_api.fleet.job import Activity, Job, Siblings, Trial

_CRASHES_BEFORE_TRIAL = 2  # most crashes are nobody's fault, so after one all the suspects simply start again
_FEW_CALLS = 8  # are tried one by one, since a trial that passes costs far less than a restart
_TOKENS_IN_FLIGHT = 2  # a crash can lose so many on their way to the gateway


def judge(jobs: Sequence[Job]) -> list[Job]:
    """For the jobs of a replica that has crashed. Returns those that are to blame, and gives the rest their trials."""
    involved = [job for job in jobs if job.activity is Activity.ACTIVE]
    suspected_calls = {job.siblings for job in involved if job.is_suspect}
    accused: defaultdict[Trial | None, list[Job]] = defaultdict(list)
    for job in involved:
        _compare_runs(job)
        job.suspect()
        if job.crashes >= _CRASHES_BEFORE_TRIAL:
            accused[job.trial].append(job)
    for trial, members in accused.items():
        if trial and trial.num_calls == 1 and len(suspected_calls) == 1:
            for job in jobs:  # the others' runs were equal only because of these
                job.probation = 0
            return members
        _split(members, depth=trial.depth + 1 if trial else 0)
    return []


def _compare_runs(job: Job) -> None:
    """A bug may strike some steps after each start, and the job then gains tokens between its crashes.

    Two runs of one length suggest that. The job's next tokens are withheld until it is past that length.
    So each further run is a replay, in which its own crash recurs at the same token and another's does not.
    """
    run = len(job.choice.tokens) - job.resumed_at + len(job.withheld)
    if not run:
        return
    if job.last_run is not None and abs(run - job.last_run) <= _TOKENS_IN_FLIGHT:
        job.probation = max(run, job.last_run) + _TOKENS_IN_FLIGHT
    else:
        job.acquit()
    job.last_run = run


def _split(jobs: Sequence[Job], depth: int) -> None:
    """By halves, and once more at each depth, since every crash costs a restart: 1,024 calls take four trials."""
    calls: defaultdict[Siblings, list[Job]] = defaultdict(list)
    for job in jobs:
        calls[job.siblings].append(job)
    num_trials = len(calls) if len(calls) <= _FEW_CALLS else min(2 << depth, len(calls))
    for index in range(num_trials):
        part = list(calls.values())[index::num_trials]
        trial = Trial(depth=depth, num_calls=len(part))
        for members in part:
            for job in members:
                job.trial = trial


def may_start(job: Job, address: str, trial_there: Trial | None) -> bool:
    """A replica holds one trial at a time. And a call's jobs are probably all poisoned if one is, so its suspects keep
    to one replica and its other jobs wait for them.
    """
    suspects = job.siblings.suspects
    if not job.is_suspect:
        return not suspects
    if job.trial and trial_there and job.trial is not trial_there:
        return False
    return address == next((other.address for other in suspects if other.is_on_replica), address)
