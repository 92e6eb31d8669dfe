"""Jobs made by hand."""

from msgspec.structs import replace

from node.jobs.records import Job, JobOptions, JobProgress, JobQuote, JobState, Posting
from protocol.job_plan import JobPlan
from protocol.pay import Reward
from tests.protocol.samples import SPEC


def job_of(task, **changes):
    options = JobOptions("", "", recheck=False, attempts=10)
    quote = JobQuote(JobPlan(SPEC), Reward(), task.terms.budget_wei, "")
    progress = JobProgress(JobState.RUNNING, (Posting(SPEC, task.terms, task.id, 0, 0),))
    return changed(Job("job", 0, options, quote, progress), **changes)


def changed(job, **changes):
    """The job with these fields replaced, in whichever of its parts has each."""
    for field, value in changes.items():
        (part,) = (
            name
            for name in ("options", "quote", "progress", "result")
            if field in getattr(job, name).__struct_fields__
        )
        job = replace(job, **{part: replace(getattr(job, part), **{field: value})})
    return job
