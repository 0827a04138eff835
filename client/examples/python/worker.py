"""Works on a Quire queue, and prints each job until it is interrupted.

It calls only `lease` and `settle`. It needs what example.py needs, and that file.
"""

import argparse
import itertools
import random
import signal
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor, wait

from quire.ttypes import Action, LeaseRequest, Settlement, SettleRequest

from example import parse_arguments, retry, run_or_exit

# The longest that a call waits for a job, and so about the longest that a stop takes.
WAIT_MS = 250


def show(job):
    """Does a job. A value that is not UTF-8 raises an exception, as any failure should."""
    text = (job.message.value or b"").decode()
    print(f"partition {job.partition} offset {job.offset} attempt {job.attempt}: {text!r}", flush=True)


def attempt(handle, job):
    """Returns what is to become of a job."""
    try:
        handle(job)
    except Exception as error:  # The queue tries it again, or dead-letters it.
        return Settlement(job.ticket, Action.RETRY, reason=repr(error))
    return Settlement(job.ticket, Action.ACK)


def take(broker, queue, worker):
    """Leases at most one job. Counting the tries lets the queue take back a job whose reply was lost."""
    ask = {"queue": queue, "worker": worker, "max_jobs": 1, "wait_ms": WAIT_MS, "call": random.randrange(1, 2**63)}
    tries = itertools.count()
    return retry(lambda: broker.lease(LeaseRequest(retries=next(tries), **ask)), repeatable=True)


def settle(broker, queue, job, settlement):
    """Answers for a job, and returns whether its lease held."""
    # The id keeps the answer from any later queue of the same name.
    request = SettleRequest(queue.name, queue.id, [settlement])
    failures = retry(lambda: broker.settle(request), repeatable=True)
    for failure in failures:
        print(f"partition {job.partition} offset {job.offset}: {failure.error.message}", file=sys.stderr)
    return not failures


def see_through(broker, queue, job, running):
    """Extends a job's lease four times in each of its lengths until the handler ends, and then gives its answer."""
    while wait([running], timeout=queue.settings.lease_ms / 4000).not_done:
        if not settle(broker, queue, job, Settlement(job.ticket, Action.EXTEND)):
            # The job may have gone to another worker. A thread cannot be stopped, so this one runs to its end.
            wait([running])
            return
    settle(broker, queue, job, running.result())


def work(broker, queue, handle, stopping):
    worker = f"python-{uuid.uuid4().hex[:12]}"
    # The handler has a thread of its own, so that this one is free to extend the lease.
    with ThreadPoolExecutor(max_workers=1) as handler:
        while not stopping.is_set():
            leased = take(broker, queue, worker)
            for job in leased.jobs:
                see_through(broker, leased.queue, job, handler.submit(attempt, handle, job))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("queue")
    args = parse_arguments(parser)
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    run_or_exit(args, lambda broker: work(broker, args.queue, show, stopping))


if __name__ == "__main__":
    main()
