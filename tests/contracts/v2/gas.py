"""The gas of whole tasks, by the built-in chain's receipts."""

from collections import Counter

from tests.contracts.v2.job import PASS, Job


def undisputed(net, **terms):
    """Give each call's gas, with everyone's pay collected."""
    net.gas.clear()
    job = Job(net, **terms).assign().accept()
    for _ in range(job.terms.windows - 1):
        job.commit_window()
    job.commit().keep().vote(PASS).settle()
    return collected(net, job)


def collected(net, job):
    for payee in dict.fromkeys(each.payee for each in job.task.payments if int(each.payee, 16)):
        net.send(payee, net.calls.withdraw())
    gas = Counter()
    for name, used in net.gas:
        gas[name] += used
    return gas
