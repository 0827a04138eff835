"""Works on a Quire queue, and prints each job until it is interrupted.

It calls only `lease` and `settle`. It needs what example.py needs, and that file.
"""

import argparse
import signal
import sys
import threading
import uuid

from quire.ttypes import Action, LeaseRequest, Settlement, SettleRequest

from example import parse_arguments, retry, run_or_exit

# The longest that a call waits for a job, and so about the longest that a stop takes.
WAIT_MS = 250


def show(job):
    """Does a job. A value that is not UTF-8 raises an exception, as any failure should."""
    text = (job.message.value or b"").decode()
    print(f"partition {job.partition} offset {job.offset} attempt {job.attempt}: {text!r}", flush=True)


def attempt(handle, job):
    """Returns what is to become of a job. One that may outlast its lease must also be settled with EXTEND as it runs."""
    try:
        handle(job)
    except Exception as error:  # The queue tries it again, or dead-letters it.
        return Settlement(job.ticket, Action.RETRY, reason=repr(error))
    return Settlement(job.ticket, Action.ACK)


def work(broker, queue, handle, stopping):
    request = LeaseRequest(queue=queue, worker=f"python-{uuid.uuid4().hex[:12]}", max_jobs=1, wait_ms=WAIT_MS)
    while not stopping.is_set():
        # Jobs whose reply was lost come again once their lease has expired.
        leased = retry(lambda: broker.lease(request), repeatable=True)
        for job in leased.jobs:
            # The id keeps the answer from any later queue of the same name.
            answer = SettleRequest(queue, leased.queue.id, [attempt(handle, job)])
            for failure in retry(lambda: broker.settle(answer), repeatable=True):
                print(f"partition {job.partition} offset {job.offset}: {failure.error.message}", file=sys.stderr)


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
