# A cluster on one machine, driven by `make up`, `make scale-bookies`,
# `make scale-brokers` and `make down`. See docs/tasks/deploy.md.
#
# Each node is a service of its own, since replicas of one service cannot each
# have a named volume. Those in the profile "spare" start only by scaling.

x-tls: &tls ${QUIRE_SECRETS:?use make up}/node:/etc/quire:ro

x-node: &node
  image: ${QUIRE_IMAGE:-quire:local}
  restart: unless-stopped
  stop_grace_period: 30s
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Nodes look up only each other. With no outside resolver, the name of a
  # stopped one fails at once, and never resolves to an outside host.
  dns: 127.0.0.1
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}
  environment:
    QUIRE_TLS_DIR: /etc/quire
    QUIRE_HTTP: ":7680"
    # The brokers share the first one's published port, and so are one broker to Kafka clients.
    QUIRE_KAFKA_ADVERTISE: ${QUIRE_KAFKA_ADVERTISE:-}
    QUIRE_METASTORE: metastore-1:7652,metastore-2:7652,metastore-3:7652
    QUIRE_PEERS: m1=metastore-1:7652,m2=metastore-2:7652,m3=metastore-3:7652

# A node that listens on every interface advertises its host name.
x-bookie: &bookie
  <<: *node
  command: serve bookie --listen :7651

x-broker: &broker
  <<: *node
  command: serve broker --listen :7650
  volumes: [*tls]

services:
  metastore-1:
    <<: *node
    command: serve metastore --listen :7652 --id m1
    volumes: ["metastore-1:/var/lib/quire", *tls]
  metastore-2:
    <<: *node
    command: serve metastore --listen :7652 --id m2
    volumes: ["metastore-2:/var/lib/quire", *tls]
  metastore-3:
    <<: *node
    command: serve metastore --listen :7652 --id m3
    volumes: ["metastore-3:/var/lib/quire", *tls]

  bookie-1: {<<: *bookie, hostname: bookie-1, volumes: ["bookie-1:/var/lib/quire", *tls]}
  bookie-2: {<<: *bookie, hostname: bookie-2, volumes: ["bookie-2:/var/lib/quire", *tls]}
  bookie-3: {<<: *bookie, hostname: bookie-3, volumes: ["bookie-3:/var/lib/quire", *tls]}
  bookie-4: {<<: *bookie, hostname: bookie-4, volumes: ["bookie-4:/var/lib/quire", *tls], profiles: [spare]}
  bookie-5: {<<: *bookie, hostname: bookie-5, volumes: ["bookie-5:/var/lib/quire", *tls], profiles: [spare]}
  bookie-6: {<<: *bookie, hostname: bookie-6, volumes: ["bookie-6:/var/lib/quire", *tls], profiles: [spare]}
  bookie-7: {<<: *bookie, hostname: bookie-7, volumes: ["bookie-7:/var/lib/quire", *tls], profiles: [spare]}
  bookie-8: {<<: *bookie, hostname: bookie-8, volumes: ["bookie-8:/var/lib/quire", *tls], profiles: [spare]}

  broker-1:
    <<: *broker
    hostname: broker-1
    ports: ["127.0.0.1:${QUIRE_PORT_1:-7650}:7650", "127.0.0.1:${QUIRE_CONSOLE_PORT:-7680}:7680"]
  broker-2:
    <<: *broker
    hostname: broker-2
    ports: ["127.0.0.1:${QUIRE_PORT_2:-7651}:7650"]
  broker-3:
    <<: *broker
    hostname: broker-3
    ports: ["127.0.0.1:${QUIRE_PORT_3:-7652}:7650"]
    profiles: [spare]
  broker-4:
    <<: *broker
    hostname: broker-4
    ports: ["127.0.0.1:${QUIRE_PORT_4:-7653}:7650"]
    profiles: [spare]
  broker-5:
    <<: *broker
    hostname: broker-5
    ports: ["127.0.0.1:${QUIRE_PORT_5:-7654}:7650"]
    profiles: [spare]

volumes:
  metastore-1:
  metastore-2:
  metastore-3:
  bookie-1:
  bookie-2:
  bookie-3:
  bookie-4:
  bookie-5:
  bookie-6:
  bookie-7:
  bookie-8:
