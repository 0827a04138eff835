"""Sends messages to a Quire topic, then prints all that the topic holds.

It needs Apache Thrift's library, and the code that this command generates:

    thrift --gen py -out . ../../../broker/broker.thrift
"""

import argparse
import codecs
import logging
import os
import ssl
import sys
import time

from thrift.protocol.TBinaryProtocol import TBinaryProtocolAccelerated
from thrift.Thrift import TApplicationException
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
# Every node's certificate has this name, whatever its address.
NODE_NAME = "quire-node"
PASSING_FAULTS = {ErrorCode.NOT_OWNER, ErrorCode.UNAVAILABLE, ErrorCode.NOT_ENOUGH_BOOKIES, ErrorCode.OVER_RATE}


def retry(call, repeatable=False):
    """Repeats a call while it fails for a passing reason, and has changed nothing or is safe to repeat."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return call()
        except QuireError as error:
            unsafe = error.outcome_unknown and not repeatable
            if error.code not in PASSING_FAULTS or unsafe or time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def checked(results):
    """Raises the first fault of a partition. Those come in the results, not as exceptions."""
    for result in results:
        if result.error:
            raise result.error
    return results


def ensure_topic(broker, name):
    """Returns a topic, made with the default settings if it is missing. Only that takes the admin right."""
    try:
        return retry(lambda: broker.createTopic(CreateTopicRequest(name=name, settings=TopicSettings())))
    except QuireError as error:
        if error.code not in (ErrorCode.TOPIC_EXISTS, ErrorCode.FORBIDDEN):
            raise
    return retry(lambda: broker.route(name, 0)).topic


def send(broker, topic, message):
    """Stores a message in the partition that the broker picks by its key, and returns the receipt.

    One request can carry many messages, which is far faster. To retry even when the outcome is
    unknown, give the request a partition, a producer and a sequence: see SendRequest.
    """
    request = SendRequest(topic=topic.name, topic_id=topic.id, messages=[message])
    return retry(lambda: checked(broker.send(request)))[0]


def report_gap(partition, gap):
    fate = "expired" if gap.reason == GapReason.EXPIRED else "may have been lost"
    print(f"partition {partition}: offsets {gap.first_offset} to {gap.next_offset - 1} {fate}", file=sys.stderr)


def read(broker, topic, partition):
    """Yields a partition's messages from the earliest to the end that it has now."""
    where = {"topic": topic.name, "topic_id": topic.id, "partition": partition}
    bounds = retry(lambda: checked(broker.seek(SeekRequest(queries=[SeekQuery(**where)]))))[0]
    position = Position(offset=bounds.start_offset, **where)
    request = FetchRequest(positions=[position], wait_ms=5000)
    # To follow the partition for ever, drop this condition: `receive` waits for new messages.
    while position.offset < bounds.end_offset:
        for received in retry(lambda: checked(broker.receive(request))):
            if received.gap:
                report_gap(partition, received.gap)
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
    # The route also lists the partitions that a resize has removed, which can still be read.
    for partition in range(len(retry(lambda: broker.route(topic.name, topic.id)).owners)):
        for stored in read(broker, topic, partition):
            message = stored.message
            print(f"partition {partition} offset {stored.offset}: key {message.key!r}, value {message.value!r}")


def read_text(path):
    """Reads a file, which Windows may have saved with a byte-order mark or as UTF-16."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        # The path is left out, since it may be a token itself.
        raise argparse.ArgumentTypeError(error.strerror) from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace").strip()


def read_ca(path):
    """Returns TLS settings that trust only the certificates in a file."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(cadata=read_text(path).encode("ascii", "ignore").decode())
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{path}: {error}") from None
    except (ssl.SSLError, ValueError):
        raise argparse.ArgumentTypeError(f"{path} holds no certificate in PEM form") from None
    return context


def parse_arguments(parser):
    """Adds the flags that say how to reach the cluster, and parses the command line."""

    def address(text):
        host, _, port = text.rpartition(":")
        if not host or not port.isdigit():
            raise argparse.ArgumentTypeError("must be HOST:PORT")
        return text

    parser.add_argument("--broker", default="127.0.0.1:7650", type=address, metavar="HOST:PORT")
    parser.add_argument("--tls-ca", dest="tls", type=read_ca, metavar="FILE", help="a secure cluster's ca.crt")
    parser.add_argument("--token-file", dest="token", type=read_text, metavar="FILE", help="holds a token for it")
    args = parser.parse_args()
    if args.token and not args.tls:
        parser.error("--token-file needs --tls-ca, since a token is sent only over TLS")
    return args


class Connection:
    """Gives a `with` block a client, which carries one call at a time and so is for one thread.

    contextlib.contextmanager will not do: it modifies exceptions, and Thrift's are immutable.
    """

    def __init__(self, args):
        host, _, port = args.broker.rpartition(":")
        self.socket = TSocket(host.strip("[]"), int(port))
        self.socket.setTimeout(2 * PATIENCE_SECONDS * 1000)
        self.transport = TFramedTransport(self.socket)
        self.tls, self.token = args.tls, args.token

    def __enter__(self):
        self.transport.open()
        if self.tls:
            # Thrift's own TSSLSocket would not say why it refused a certificate.
            self.socket.setHandle(self.tls.wrap_socket(self.socket.handle, server_hostname=NODE_NAME))
        broker = Broker.Client(TBinaryProtocolAccelerated(self.transport))
        if self.token:
            retry(lambda: broker.authenticate(self.token))
        return broker

    def __exit__(self, *_):
        self.transport.close()


def run_or_exit(args, work):
    """Calls work with a client, and ends the program with one line if that fails."""
    # Thrift logs each failure that it also raises.
    logging.getLogger("thrift").setLevel(logging.CRITICAL)
    try:
        with Connection(args) as broker:
            work(broker)
    except QuireError as error:
        sys.exit(error.message + (" (it may have taken effect)" if error.outcome_unknown else ""))
    except (TTransportException, TApplicationException, ssl.SSLError) as error:
        sys.exit(f"cannot talk to the broker at {args.broker}: {error}")
    except OSError as error:
        sys.exit(str(error))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("topic")
    parser.add_argument("messages", nargs="*", type=parse_message, metavar="[KEY=]VALUE")
    args = parse_arguments(parser)
    run_or_exit(args, lambda broker: run(broker, args.topic, args.messages))


if __name__ == "__main__":
    main()
