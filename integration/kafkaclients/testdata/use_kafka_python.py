"""Drives kafka-python for clients_test.go: use_kafka_python.py SETTINGS COMMAND ARG...

SETTINGS is a JSON object with librdkafka's names. A message is a line, KEY:VALUE.
"""

import itertools
import json
import sys

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition, errors
from kafka.admin import ConfigResource, ConfigResourceType, NewPartitions, NewTopic
from kafka.structs import OffsetAndMetadata

settings = json.loads(sys.argv[1])


class Token:
    def token(self):
        return settings["sasl.password"]


common = {"bootstrap_servers": settings["bootstrap.servers"]}
if "sasl.mechanism" in settings:
    common.update(
        security_protocol=settings["security.protocol"],
        ssl_cafile=settings["ssl.ca.location"],
        sasl_mechanism=settings["sasl.mechanism"],
        sasl_plain_username=settings["sasl.username"],
        sasl_plain_password=settings["sasl.password"],
        sasl_oauth_token_provider=Token(),
    )


def produce(topic):
    codec = settings.get("compression.codec", "none")
    producer = KafkaProducer(
        **common, compression_type=None if codec == "none" else codec, acks="all", linger_ms=50,
        retries=20, max_in_flight_requests_per_connection=1)
    sent = []
    for line in sys.stdin.buffer.read().splitlines():
        key, value = line.split(b":", 1)
        sent.append(producer.send(topic, value, key, headers=[("origin", b"test")]))
    for future in sent:
        future.get()
    producer.close()


def show(consumer, count):
    for m in itertools.islice(consumer, int(count)):
        print(f"{m.key.decode()}:{m.value.decode()}", ",".join(f"{k}={v.decode()}" for k, v in m.headers))


def consume(topic, count):
    consumer = KafkaConsumer(topic, **common, auto_offset_reset="earliest")
    show(consumer, count)
    consumer.close()


def drain(topic):
    consumer, partition = KafkaConsumer(**common, auto_offset_reset="earliest"), TopicPartition(topic, 0)
    consumer.assign([partition])
    end = consumer.end_offsets([partition])[partition]
    while consumer.position(partition) < end:
        messages = consumer.poll(100).get(partition, [])
        show(messages, len(messages))
    consumer.close()


def group(topic, name, count):
    consumer = KafkaConsumer(topic, **common, group_id=name, auto_offset_reset="earliest", enable_auto_commit=False)
    show(consumer, count)
    consumer.commit()
    consumer.close()


def offset(topic, timestamp):
    partition = TopicPartition(topic, 0)
    found = KafkaConsumer(**common).offsets_for_times({partition: int(timestamp)})[partition]
    print(found.offset if found else -1)


def refused(error, call, *args):
    try:
        call(*args)
    except error:
        return
    raise AssertionError(f"{call.__name__} did not raise {error.__name__}")


def admin(topic):
    """Leaves the topic with 3 partitions and a retention of 2 hours."""
    client = KafkaAdminClient(**common)
    assert len(client.describe_cluster()["brokers"]) == 3
    client.create_topics([NewTopic(topic, 2, 3, topic_configs={"retention.ms": "3600000"}), NewTopic(topic + "-gone", 1, 1)])
    refused(errors.TopicAlreadyExistsError, client.create_topics, [NewTopic(topic, 1, 1)])
    refused(errors.InvalidConfigurationError, client.create_topics,
            [NewTopic(topic + "-gzip", 1, 1, topic_configs={"compression.type": "gzip"})])
    client.create_partitions({topic: NewPartitions(3)})
    client.delete_topics([topic + "-gone"])

    [response] = client.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
    configs = {entry[0]: entry[1] for entry in response.resources[0][4]}
    assert configs["retention.ms"] == "3600000", configs
    response = client.alter_configs([ConfigResource(ConfigResourceType.TOPIC, topic, {"retention.ms": "7200000"})])
    assert response.resources[0][0] == 0, response

    name, committed = topic + "-group", {TopicPartition(topic, 1): OffsetAndMetadata(0, "note")}
    consumer = KafkaConsumer(topic, **common, group_id=name, client_id="reader", enable_auto_commit=False)
    while not consumer.assignment():
        consumer.poll(100)
    consumer.commit(committed)
    [described] = client.describe_consumer_groups([name])
    assert (described.state, [m.client_id for m in described.members]) == ("Stable", ["reader"]), described
    assert (name, "consumer") in client.list_consumer_groups()
    assert client.list_consumer_group_offsets(name) == committed
    assert client.delete_consumer_groups([name]) == [(name, errors.NonEmptyGroupError)]
    consumer.close()
    assert client.delete_consumer_groups([name]) == [(name, errors.NoError)]


globals()[sys.argv[2]](*sys.argv[3:])
