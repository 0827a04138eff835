"""Drives confluent-kafka for clients_test.go: use_confluent_kafka.py SETTINGS COMMAND ARG...

SETTINGS is a JSON object with librdkafka's names. A message is a line, KEY:VALUE.
"""

import json
import sys
import time

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewPartitions, NewTopic

settings = json.loads(sys.argv[1])
if settings.get("sasl.mechanism") == "OAUTHBEARER":
    settings["oauth_cb"] = lambda _: (settings["sasl.password"], time.time() + 3600)


def exit_if_refused(error):
    if error.code() == KafkaError._AUTHENTICATION:
        sys.exit(error.str())


settings["error_cb"] = exit_if_refused


def produce(topic):
    producer, outcomes = Producer(settings), []
    lines = sys.stdin.buffer.read().splitlines()
    for line in lines:
        key, value = line.split(b":", 1)
        producer.produce(topic, value, key, headers={"origin": "test"}, on_delivery=lambda error, _: outcomes.append(error))
    producer.flush()
    assert outcomes == [None] * len(lines), set(map(str, outcomes))


def new_consumer(name, more={}):
    return Consumer({**settings, "group.id": name, "auto.offset.reset": "earliest", "enable.auto.commit": False, **more})


def poll(consumer):
    m = consumer.poll(0.05)
    if m is not None and m.error():
        raise KafkaException(m.error())
    return m


def show(consumer, count):
    for _ in range(int(count)):
        while (m := poll(consumer)) is None:
            pass
        print_message(m)


def print_message(m):
    print(f"{m.key().decode()}:{m.value().decode()}", ",".join(f"{k}={v.decode()}" for k, v in m.headers()))


def consume(topic, count):
    consumer = new_consumer("unused")
    consumer.poll(0)  # This asks for the token, if there is one.
    consumer.assign([TopicPartition(topic, p) for p in consumer.list_topics(topic).topics[topic].partitions])
    show(consumer, count)
    consumer.close()


def drain(topic):
    consumer = new_consumer("unused", {"enable.partition.eof": True})
    consumer.assign([TopicPartition(topic, 0)])
    while not (m := consumer.poll()).error():
        print_message(m)
    assert m.error().code() == KafkaError._PARTITION_EOF, m.error()
    assert m.offset() == consumer.get_watermark_offsets(TopicPartition(topic, 0))[1], m.offset()
    consumer.close()


def group(topic, name, count):
    consumer = new_consumer(name)
    consumer.subscribe([topic])
    show(consumer, count)
    consumer.commit(asynchronous=False)
    consumer.close()


def offset(topic, timestamp):
    [found] = new_consumer("unused").offsets_for_times([TopicPartition(topic, 0, int(timestamp))], 60)
    assert found.error is None, found
    print(found.offset)


class Member:
    """A member of the topic's group, which records the partitions that it is given and loses."""

    def __init__(self, topic, more):
        self.consumer = new_consumer(topic, {"heartbeat.interval.ms": 100, **more})
        self.assigned, self.revoked = [], []
        self.consumer.subscribe(
            [topic],
            on_assign=lambda _, partitions: self.assigned.extend(p.partition for p in partitions),
            on_revoke=lambda _, partitions: self.revoked.extend(p.partition for p in partitions))

    def held(self):
        return sorted(p.partition for p in self.consumer.assignment())


def share(*members):
    """Polls until the members have equal shares of 4 partitions."""
    while sorted(p for m in members for p in m.held()) != [0, 1, 2, 3] or len({len(m.held()) for m in members}) > 1:
        for m in members:
            poll(m.consumer)


def cooperative(topic):
    """A member loses only the partitions that go to the new one."""
    sticky = {"partition.assignment.strategy": "cooperative-sticky"}
    first = Member(topic, sticky)
    share(first)
    second = Member(topic, sticky)
    share(first, second)
    moved = second.held()
    assert sorted(first.revoked) == moved, (first.revoked, moved)
    second.consumer.close()
    share(first)
    assert sorted(first.revoked) == moved, (first.revoked, moved)
    first.consumer.close()


def static(topic):
    """Each member restarts in turn, one of them the leader, and gets its partitions back with no rebalance."""
    def start(instance):
        return Member(topic, {"group.instance.id": instance, "session.timeout.ms": 120000})

    members = {instance: start(instance) for instance in "ab"}
    share(*members.values())
    for instance, other in "ab", "ba":
        held, revoked = members[instance].held(), len(members[other].revoked)
        members[instance].consumer.close()
        members[instance] = start(instance)
        share(*members.values())
        assert members[instance].held() == held, (members[instance].held(), held)
        assert len(members[other].revoked) == revoked, members[other].revoked
    for m in members.values():
        m.consumer.close()


def copy(source, target, count):
    """Copies messages in transactions of 100. The first is aborted, and the third is left open for a successor."""
    def start():
        producer = Producer({**settings, "transactional.id": target})
        producer.init_transactions(60)
        return producer

    def write(producer):
        consumer = new_consumer(target)
        consumer.assign([TopicPartition(source, 0)])
        producer.begin_transaction()
        for _ in range(100):
            while (m := poll(consumer)) is None:
                pass
            producer.produce(target, m.value(), m.key(), headers=m.headers())
        position = consumer.position(consumer.assignment())
        producer.send_offsets_to_transaction(position, consumer.consumer_group_metadata(), 60)
        producer.flush()
        consumer.close()

    zombie = start()
    write(zombie)
    zombie.abort_transaction(60)
    write(zombie)
    zombie.commit_transaction(60)
    write(zombie)
    producer = start()
    try:
        zombie.commit_transaction(60)
        sys.exit("a fenced producer has committed")
    except KafkaException as e:
        assert e.args[0].code() == KafkaError._FENCED, e
    for _ in range(100, int(count), 100):
        write(producer)
        producer.commit_transaction(60)


def results(futures):
    return [future.result() for future in futures.values()]


def refused(code, futures):
    [future] = futures.values()
    assert future.exception() and future.exception().args[0].code() == code, future.exception()


def admin(topic):
    """Leaves the topic with 3 partitions and a retention of 2 hours."""
    client = AdminClient(settings)
    assert len(client.list_topics().brokers) == 3
    results(client.create_topics([NewTopic(topic, 2, 3, config={"retention.ms": "3600000"}), NewTopic(topic + "-gone", 1, 1)]))
    refused(KafkaError.TOPIC_ALREADY_EXISTS, client.create_topics([NewTopic(topic, 1, 1)]))
    refused(KafkaError.INVALID_CONFIG,
            client.create_topics([NewTopic(topic + "-gzip", 1, 1, config={"compression.type": "gzip"})]))
    results(client.create_partitions([NewPartitions(topic, 3)]))
    results(client.delete_topics([topic + "-gone"]))

    [configs] = results(client.describe_configs([ConfigResource("topic", topic)]))
    assert configs["retention.ms"].value == "3600000", configs
    results(client.alter_configs([ConfigResource("topic", topic, {"retention.ms": "7200000"})]))

    member = Member(topic, {"client.id": "reader"})
    while not member.held():
        poll(member.consumer)
    [described] = client.list_groups(topic, timeout=60)
    assert (described.state, [m.client_id for m in described.members]) == ("Stable", ["reader"]), described
    member.consumer.close()


globals()[sys.argv[2]](*sys.argv[3:])
