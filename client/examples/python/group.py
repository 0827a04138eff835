"""Joins a Quire consumer group, and prints its share of the messages until it is interrupted.

Each message is committed once it has been handled, so it is handled at least once, and a clean
join or leave repeats nothing. It needs what example.py needs, and that file.
"""

import argparse
import random
import signal
import threading
import time
import uuid

from quire.ttypes import Commit, ErrorCode, FetchRequest, Heartbeat, Position, QuireError, SeekQuery, SeekRequest

from example import Connection, checked, parse_arguments, report_gap, retry, run_or_exit

SESSION_SECONDS = 10
# The longest that a call waits for news, and so about the longest that a handover or a stop takes.
WAIT_MS = 250
EXPELLED = {ErrorCode.UNKNOWN_MEMBER, ErrorCode.GROUP_NOT_FOUND}


class Membership:
    """Keeps a place in a group. It has a thread of its own, so a message may take any time."""

    def __init__(self, args):
        self.args = args
        self.heartbeat = Heartbeat(
            group=args.group,
            member=f"python-{uuid.uuid4().hex[:12]}",
            token=random.randrange(1, 2**63),
            version=0,
            topics=args.topics,
            session_ms=SESSION_SECONDS * 1000,
            wait_ms=WAIT_MS,
        )
        # The thread replaces these, and never changes one in place.
        self.grants = {}
        self.contact = time.monotonic()
        self.failure = None
        self.leaving = False
        self.thread = threading.Thread(target=self.keep_beating)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        """Leaves the group, once no heartbeat can join it again."""
        self.leaving = True
        self.thread.join()
        if not self.failure:
            beat = self.heartbeat
            with Connection(self.args) as broker:
                retry(lambda: broker.leaveGroup(beat.group, beat.member, beat.token), repeatable=True)

    def keep_beating(self):
        try:
            with Connection(self.args) as broker:
                while not self.leaving:
                    self.beat(broker)
        except Exception as error:  # The main thread raises it.
            self.failure = error

    def beat(self, broker):
        sent = time.monotonic()
        try:
            assignment = retry(lambda: broker.heartbeat(self.heartbeat), repeatable=True)
        except QuireError as error:
            if error.code not in EXPELLED:
                raise
            self.grants, self.heartbeat.version = {}, 0
            return
        self.grants = {grant.number: grant for grant in assignment.grants}
        self.contact, self.heartbeat.version = sent, assignment.version

    def may_read(self, number):
        """After a whole session without an answer, the partition may be another member's."""
        grant = self.grants.get(number)
        return grant is not None and not grant.revoked and time.monotonic() - self.contact < SESSION_SECONDS


class Consumer:
    """Reads and commits the partitions that a membership is granted."""

    def __init__(self, broker, membership, handle):
        self.broker, self.membership, self.handle = broker, membership, handle
        # The next offset to handle under each grant's number, or None once the grant is over.
        self.offsets = {}
        self.stopping = False

    def stop(self, *_):
        self.stopping = True

    def run(self):
        while not self.stopping:
            if self.membership.failure:
                raise self.membership.failure
            if grants := self.follow_grants():
                self.read(grants)
            else:
                time.sleep(WAIT_MS / 1000)

    def follow_grants(self):
        """Takes up new grants and releases revoked ones. Returns those to read."""
        grants = self.membership.grants.values()
        self.offsets = {grant.number: self.offsets.get(grant.number, grant.offset) for grant in grants}
        self.commit([g for g in grants if g.revoked and self.offsets[g.number] is not None], release=True)
        # Where the group has no cursor, it starts at the earliest message.
        if unplaced := [g for g in grants if self.offsets[g.number] == -1]:
            request = SeekRequest(queries=[SeekQuery(g.topic, g.topic_id, g.partition) for g in unplaced])
            for grant, found in zip(unplaced, retry(lambda: checked(self.broker.seek(request)))):
                self.offsets[grant.number] = found.start_offset
            self.commit(unplaced)
        return [g for g in grants if self.offsets[g.number] is not None and self.membership.may_read(g.number)]

    def read(self, grants):
        # The broker serves positions in order while it has room, so no partition is always last.
        random.shuffle(grants)
        # The layout holds back what was stored after a resize until the group is ready for it.
        positions = [Position(g.topic, g.topic_id, g.partition, self.offsets[g.number], g.layout) for g in grants]
        request = FetchRequest(positions=positions, wait_ms=WAIT_MS)
        results = retry(lambda: checked(self.broker.receive(request)))
        try:
            for received in results:
                self.deliver(grants[received.position], received)
        finally:
            self.commit([grants[received.position] for received in results])

    def deliver(self, grant, received):
        if received.gap:
            report_gap(grant.partition, received.gap)
        for stored in received.messages or []:
            if self.stopping or not self.membership.may_read(grant.number):
                return
            self.handle(grant, stored)
            self.offsets[grant.number] = stored.offset + 1
        self.offsets[grant.number] = received.next_offset

    def commit(self, grants, release=False):
        commits = [Commit(g.topic_id, g.partition, g.number, self.offsets[g.number], release) for g in grants]

        def attempt():
            for commit, outcome in zip(commits, self.broker.commit(self.membership.heartbeat.group, commits)):
                if outcome.error and outcome.error.code not in EXPELLED | {ErrorCode.STALE_GRANT}:
                    raise outcome.error
                if outcome.error or release:
                    self.offsets[commit.grant] = None

        if commits:
            retry(attempt, repeatable=True)


def show(grant, stored):
    message = stored.message
    where = f"{grant.topic} partition {grant.partition} offset {stored.offset}"
    # A line that is still in a buffer has not been handled.
    print(f"{where}: key {message.key!r}, value {message.value!r}", flush=True)


def run(broker, membership):
    consumer = Consumer(broker, membership, show)
    signal.signal(signal.SIGINT, consumer.stop)
    signal.signal(signal.SIGTERM, consumer.stop)
    with membership:
        consumer.run()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("group")
    parser.add_argument("topics", nargs="+", metavar="topic")
    args = parse_arguments(parser)
    run_or_exit(args, lambda broker: run(broker, Membership(args)))


if __name__ == "__main__":
    main()
