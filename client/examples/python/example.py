"""Sends messages to a Quire topic, then prints all that the topic holds.

It needs Apache Thrift's library, and the code that this command generates:

    thrift --gen py -out . ../../../broker/broker.thrift
"""

import argparse
import logging
import os
import sys
import time

from thrift.protocol.TBinaryProtocol import TBinaryProtocolAccelerated
from thrift.transport.TSocket import TSocket
from thrift.transport.TTransport import TFramedTransport, TTransportException

from quire import Broker
from quire.ttypes import (
    CreateTopicRequest,
    ErrorCode,
    FetchRequest,
    GapReason,
    Message,
    Position,
    QuireError,
    SeekQuery,
    SeekRequest,
    SendRequest,
    TopicSettings,
)

PATIENCE_SECONDS = 30
PASSING_FAULTS = {ErrorCode.NOT_OWNER, ErrorCode.UNAVAILABLE, ErrorCode.NOT_ENOUGH_BOOKIES}


def retry(call):
    """Repeats a call while it fails for a passing reason and has changed nothing."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return call()
        except QuireError as error:
            if error.code not in PASSING_FAULTS or error.outcome_unknown or time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def checked(results):
    """Raises the first fault of a partition. Those come in the results, not as exceptions."""
    for result in results:
        if result.error:
            raise result.error
    return results


def ensure_topic(broker, name):
    """Returns a topic, made with the default settings if it is missing."""
    try:
        return retry(lambda: broker.createTopic(CreateTopicRequest(name=name, settings=TopicSettings())))
    except QuireError as error:
        if error.code != ErrorCode.TOPIC_EXISTS:
            raise
    return retry(lambda: broker.route(name, 0)).topic


def send(broker, topic, message):
    """Stores a message in the partition that the broker picks by its key, and returns the receipt.

    One request can carry many messages, which is far faster. To retry even when the outcome is
    unknown, give the request a partition, a producer and a sequence: see SendRequest.
    """
    request = SendRequest(topic=topic.name, topic_id=topic.id, messages=[message])
    return retry(lambda: checked(broker.send(request)))[0]


def read(broker, topic, partition):
    """Yields a partition's messages from the earliest to the end that it has now."""
    where = {"topic": topic.name, "topic_id": topic.id, "partition": partition}
    bounds = retry(lambda: checked(broker.seek(SeekRequest(queries=[SeekQuery(**where)]))))[0]
    position = Position(offset=bounds.start_offset, **where)
    request = FetchRequest(positions=[position], wait_ms=5000)
    # To follow the partition for ever, drop this condition: `receive` waits for new messages.
    while position.offset < bounds.end_offset:
        for received in retry(lambda: checked(broker.receive(request))):
            if gap := received.gap:
                fate = "expired" if gap.reason == GapReason.EXPIRED else "may have been lost"
                span = f"{gap.first_offset} to {gap.next_offset - 1}"
                print(f"partition {partition}: offsets {span} {fate}", file=sys.stderr)
            yield from received.messages or []
            position.offset = received.next_offset


def parse_message(argument):
    key, separator, value = os.fsencode(argument).partition(b"=")
    return Message(key=key, value=value) if separator else Message(value=key)


def run(broker, name, messages):
    topic = ensure_topic(broker, name)
    for message in messages:
        receipt = send(broker, topic, message)
        print(f"sent to partition {receipt.partition} at offset {receipt.offset}")
    for partition in range(topic.settings.partitions):
        for stored in read(broker, topic, partition):
            message = stored.message
            print(f"partition {partition} offset {stored.offset}: key {message.key!r}, value {message.value!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--broker", default="127.0.0.1:7650", metavar="HOST:PORT")
    parser.add_argument("topic")
    parser.add_argument("messages", nargs="*", type=parse_message, metavar="[KEY=]VALUE")
    args = parser.parse_args()
    host, _, port = args.broker.rpartition(":")
    if not host or not port.isdigit():
        parser.error("--broker must be HOST:PORT")

    # Thrift logs each failure that it also raises.
    logging.getLogger("thrift").setLevel(logging.CRITICAL)
    socket = TSocket(host.strip("[]"), int(port))
    socket.setTimeout(2 * PATIENCE_SECONDS * 1000)
    transport = TFramedTransport(socket)
    try:
        transport.open()
        run(Broker.Client(TBinaryProtocolAccelerated(transport)), args.topic, args.messages)
    except QuireError as error:
        sys.exit(error.message + (" (it may have taken effect)" if error.outcome_unknown else ""))
    except (TTransportException, OSError) as error:
        sys.exit(f"cannot talk to the broker at {args.broker}: {error}")
    finally:
        transport.close()


if __name__ == "__main__":
    main()
