# Run with: promtool test rules alerts_test.yaml
#
# Each rule is shown to fire, and to keep quiet in the case most like it that is
# no trouble. There is a sample a minute; "1x5" is six samples of 1.

rule_files: [alerts.yaml]

tests:
  - name: a node that stays down, not a restart or another service
    interval: 1m
    input_series:
      - series: 'up{job="quire", instance="a"}'
        values: 1 0 1 0x5
      - series: 'up{job="shop", instance="web"}'
        values: 0x8
    alert_rule_test:
      - {alertname: QuireNodeDown, eval_time: 1m, exp_alerts: []}
      - {alertname: QuireNodeDown, eval_time: 4m, exp_alerts: []}
      - alertname: QuireNodeDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, instance: a}
            exp_annotations: {summary: "a cannot be scraped."}

  - name: no leader, not a change of leader
    interval: 1m
    input_series:
      - series: 'quire_metastore_is_leader{job="quire", instance="a"}'
        values: 1 0x7
      - series: 'quire_metastore_is_leader{job="quire", instance="b"}'
        values: 0 0 1 1 0x4
    alert_rule_test:
      - {alertname: QuireNoLeader, eval_time: 1m, exp_alerts: []}
      - {alertname: QuireNoLeader, eval_time: 3m, exp_alerts: []}
      - alertname: QuireNoLeader
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: quire}
            exp_annotations: {summary: "The metastore has no leader."}

  - name: a broker that is cut off, not one that waits out an election
    interval: 1m
    input_series:
      - series: 'quire_broker_metastore_reachable{job="quire", instance="a"}'
        values: 1 0 1 0x5
      - series: 'quire_broker_metastore_reachable{job="quire", instance="b"}'
        values: 1x8
    alert_rule_test:
      - {alertname: QuireBrokerCutOff, eval_time: 1m, exp_alerts: []}
      - alertname: QuireBrokerCutOff
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: quire, instance: a}
            exp_annotations: {summary: "Broker a cannot reach the metastore."}

  - name: partitions that stay unserved under a new leader, not a move
    interval: 1m
    input_series:
      - series: 'quire_metastore_unserved_partitions{job="quire", instance="a"}'
        values: 0 9 0 3 stale
      - series: 'quire_metastore_unserved_partitions{job="quire", instance="b"}'
        values: _ _ _ _ 3 3
    alert_rule_test:
      - {alertname: QuirePartitionsUnserved, eval_time: 1m, exp_alerts: []}
      - {alertname: QuirePartitionsUnserved, eval_time: 2m, exp_alerts: []}
      - alertname: QuirePartitionsUnserved
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: quire}
            exp_annotations: {summary: "3 partitions are not being served."}

  - name: a lasting stall, not a brief one
    interval: 1m
    input_series:
      - series: 'quire_broker_stalled_partitions{job="quire", instance="a"}'
        values: 0 4 0 2x3
      - series: 'quire_broker_stalled_partitions{job="quire", instance="b"}'
        values: 0 0 0 1x3
    alert_rule_test:
      - {alertname: QuirePartitionsStalled, eval_time: 1m, exp_alerts: []}
      - {alertname: QuirePartitionsStalled, eval_time: 2m, exp_alerts: []}
      - alertname: QuirePartitionsStalled
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: quire}
            exp_annotations: {summary: "3 partitions are refusing writes."}

  - name: a cluster that stays degraded, not a rolling restart
    interval: 1m
    input_series:
      - series: 'quire_metastore_cluster_healthy{job="quire", instance="a"}'
        values: 1 0x9 1 0x20
    alert_rule_test:
      - {alertname: QuireClusterDegraded, eval_time: 10m, exp_alerts: []}
      - {alertname: QuireClusterDegraded, eval_time: 20m, exp_alerts: []}
      - alertname: QuireClusterDegraded
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire}
            exp_annotations: {summary: "It is not safe to stop another node."}

  - name: many elections, not the three of a rolling restart
    interval: 1m
    input_series:
      - series: 'quire_metastore_raft_term{job="quire", instance="a"}'
        values: 2+1x3 5x40 6+1x6
      - series: 'quire_metastore_raft_term{job="quire", instance="b"}'
        values: 2+1x3 5x40 6+1x6
    alert_rule_test:
      - {alertname: QuireFrequentElections, eval_time: 10m, exp_alerts: []}
      - alertname: QuireFrequentElections
        eval_time: 51m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire}
            exp_annotations: {summary: "The metastore keeps holding elections."}

  - name: failures under any leader, not one crash
    interval: 1m
    input_series:
      - series: 'quire_metastore_node_failures_total{job="quire", instance="a"}'
        values: 0 0 1x40 2 3 4x6
      - series: 'quire_metastore_node_failures_total{job="quire", instance="b"}'
        values: 0x44 1 2 3 4x3
    alert_rule_test:
      - {alertname: QuireNodesFlapping, eval_time: 10m, exp_alerts: []}
      - alertname: QuireNodesFlapping
        eval_time: 50m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire}
            exp_annotations: {summary: "Nodes keep being taken for dead."}

  - name: a certificate with under two weeks left, until it is renewed
    interval: 1m
    input_series:
      - series: 'quire_tls_certificate_expiry_timestamp_seconds{job="quire", instance="a"}'
        values: 1209720x4 31536000x2
    alert_rule_test:
      - {alertname: QuireCertificateExpiring, eval_time: 1m, exp_alerts: []}
      - alertname: QuireCertificateExpiring
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, instance: a}
            exp_annotations: {summary: "The certificate of a expires within two weeks."}
      - {alertname: QuireCertificateExpiring, eval_time: 6m, exp_alerts: []}

  - name: a clock that stays wrong, not one that is wrong for a moment
    interval: 1m
    input_series:
      - series: 'quire_metastore_wrong_clocks{job="quire", instance="a"}'
        values: 0 1 0 2x4
    alert_rule_test:
      - {alertname: QuireWrongClock, eval_time: 1m, exp_alerts: []}
      - alertname: QuireWrongClock
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire}
            exp_annotations: {summary: "The clocks of 2 nodes are wrong."}

  - name: connections that are refused, not idle ones that are closed
    interval: 1m
    input_series:
      - series: 'quire_broker_dismissed_connections_total{job="quire", instance="a", reason="refused"}'
        values: 0x3 9x9
      - series: 'quire_broker_dismissed_connections_total{job="quire", instance="a", reason="idle"}'
        values: 0+5x13
    alert_rule_test:
      - {alertname: QuireConnectionsRefused, eval_time: 3m, exp_alerts: []}
      - alertname: QuireConnectionsRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: quire, instance: a}
            exp_annotations: {summary: "Broker a is full, and refuses connections."}
      - {alertname: QuireConnectionsRefused, eval_time: 12m, exp_alerts: []}

  - name: a new gap for an hour, not an old one or a restart
    interval: 1m
    input_series:
      - series: 'quire_metastore_gaps{job="quire", instance="a"}'
        values: 2x4 0 2x4 3x80
      - series: 'quire_metastore_is_leader{job="quire", instance="a"}'
        values: 1x4 0 1x85
    alert_rule_test:
      - {alertname: QuireMessagesLost, eval_time: 4m, exp_alerts: []}
      - {alertname: QuireMessagesLost, eval_time: 8m, exp_alerts: []}
      - alertname: QuireMessagesLost
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, job: quire}
            exp_annotations: {summary: "There is a new gap: messages have been lost, or may have."}
      - {alertname: QuireMessagesLost, eval_time: 80m, exp_alerts: []}

  - name: ledgers that stay unreadable, not a bookie's restart
    interval: 1m
    input_series:
      - series: 'quire_metastore_unreadable_ledgers{job="quire", instance="a"}'
        values: 0 7 0 7x4
    alert_rule_test:
      - {alertname: QuireLedgersUnreadable, eval_time: 1m, exp_alerts: []}
      - {alertname: QuireLedgersUnreadable, eval_time: 2m, exp_alerts: []}
      - alertname: QuireLedgersUnreadable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: quire}
            exp_annotations: {summary: "7 ledgers have no copy on a live bookie."}

  - name: repair that has stopped, not repair that is long
    interval: 1m
    input_series:
      - series: 'quire_metastore_under_replicated_ledgers{job="quire", instance="a"}'
        values: 50-1x30 20x30 0x20
      - series: 'quire_metastore_repaired_copies_total{job="quire", instance="a"}'
        values: 0+1x30 30x51
    alert_rule_test:
      - {alertname: QuireRepairStuck, eval_time: 30m, exp_alerts: []}
      - alertname: QuireRepairStuck
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire}
            exp_annotations: {summary: "20 ledgers are short of replicas, and none is being repaired."}
      - {alertname: QuireRepairStuck, eval_time: 80m, exp_alerts: []}

  - name: a bookie that is read-only or offline
    interval: 1m
    input_series:
      - series: 'quire_bookie_read_only{job="quire", instance="a"}'
        values: 0 0 1x3
      - series: 'quire_bookie_offline{job="quire", instance="a"}'
        values: 0x5
      - series: 'quire_bookie_read_only{job="quire", instance="b"}'
        values: 0x5
      - series: 'quire_bookie_offline{job="quire", instance="b"}'
        values: 0 0 1x3
    alert_rule_test:
      - {alertname: QuireBookieUnwritable, eval_time: 1m, exp_alerts: []}
      - alertname: QuireBookieUnwritable
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, instance: a}
            exp_annotations: {summary: "Bookie a takes no writes."}
          - exp_labels: {severity: warning, job: quire, instance: b}
            exp_annotations: {summary: "Bookie b takes no writes."}

  - name: damage or read errors in the last hour
    interval: 1m
    input_series:
      - series: 'quire_bookie_damaged_entries_total{job="quire", instance="a"}'
        values: 0x4 1x80
      - series: 'quire_bookie_failed_reads_total{job="quire", instance="a"}'
        values: 0x85
      - series: 'quire_bookie_damaged_entries_total{job="quire", instance="b"}'
        values: 0x85
      - series: 'quire_bookie_failed_reads_total{job="quire", instance="b"}'
        values: 0x4 2x80
    alert_rule_test:
      - {alertname: QuireDiskDamage, eval_time: 4m, exp_alerts: []}
      - alertname: QuireDiskDamage
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, instance: a}
            exp_annotations: {summary: "Bookie a has met damage or read errors."}
          - exp_labels: {severity: warning, job: quire, instance: b}
            exp_annotations: {summary: "Bookie b has met damage or read errors."}
      - {alertname: QuireDiskDamage, eval_time: 80m, exp_alerts: []}

  - name: a bookie with a tenth of its space left, not a quarter
    interval: 1m
    input_series:
      - series: 'quire_bookie_disk_free_bytes{job="quire", instance="a"}'
        values: 25x9 10x9
      - series: 'quire_bookie_disk_used_bytes{job="quire", instance="a"}'
        values: 75x9 90x9
    alert_rule_test:
      - {alertname: QuireBookieDiskLow, eval_time: 9m, exp_alerts: []}
      - alertname: QuireBookieDiskLow
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, instance: a}
            exp_annotations: {summary: "Bookie a has 10% of its space left."}

  - name: a metastore node with 100 MiB left, not 512
    interval: 1m
    input_series:
      - series: 'quire_metastore_disk_free_bytes{job="quire", instance="a"}'
        values: 536870912x9 104857600x9
    alert_rule_test:
      - {alertname: QuireMetastoreDiskLow, eval_time: 9m, exp_alerts: []}
      - alertname: QuireMetastoreDiskLow
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, instance: a}
            exp_annotations: {summary: "Metastore node a has 100MiB of disk left."}

  - name: one slow sync in ten, not one in a thousand
    interval: 1m
    input_series:
      - series: 'quire_bookie_sync_duration_seconds_bucket{job="quire", instance="a", le="0.256"}'
        values: 0+1000x20 20900+900x20
      - series: 'quire_bookie_sync_duration_seconds_bucket{job="quire", instance="a", le="0.512"}'
        values: 0+1001x20 21020+1000x20
      - series: 'quire_bookie_sync_duration_seconds_bucket{job="quire", instance="a", le="+Inf"}'
        values: 0+1001x20 21020+1000x20
    alert_rule_test:
      - {alertname: QuireSlowSyncs, eval_time: 20m, exp_alerts: []}
      - alertname: QuireSlowSyncs
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, instance: a}
            exp_annotations: {summary: "The disk of bookie a is slow to sync."}

  - name: one slow acknowledgement in ten, not one in a thousand
    interval: 1m
    input_series:
      - series: 'quire_broker_ack_duration_seconds_bucket{job="quire", instance="a", le="1.024"}'
        values: 0+1000x20 20900+900x20
      - series: 'quire_broker_ack_duration_seconds_bucket{job="quire", instance="a", le="2.048"}'
        values: 0+1001x20 21020+1000x20
      - series: 'quire_broker_ack_duration_seconds_bucket{job="quire", instance="a", le="+Inf"}'
        values: 0+1001x20 21020+1000x20
    alert_rule_test:
      - {alertname: QuireSlowAcks, eval_time: 20m, exp_alerts: []}
      - alertname: QuireSlowAcks
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, instance: a}
            exp_annotations: {summary: "Broker a is slow to acknowledge messages."}

  - name: a group that is behind on any broker, not one that catches up
    interval: 1m
    input_series:
      - series: 'quire_broker_group_lag_seconds{job="quire", instance="a", group="billing", topic="orders"}'
        values: 0 900 400 0 0+60x15
      - series: 'quire_broker_group_lag_seconds{job="quire", instance="b", group="billing", topic="orders"}'
        values: 1x19
      - series: 'quire_broker_group_lag_seconds{job="quire", instance="a", group="audit", topic="orders"}'
        values: 200x19
    alert_rule_test:
      - {alertname: QuireGroupLagging, eval_time: 2m, exp_alerts: []}
      - {alertname: QuireGroupLagging, eval_time: 10m, exp_alerts: []}
      - alertname: QuireGroupLagging
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, group: billing, topic: orders}
            exp_annotations: {summary: "Group billing is 12m 0s behind in topic orders."}

  - name: a group whose backlog stays near the retention
    interval: 1m
    input_series:
      - series: 'quire_broker_group_retention_used_ratio{job="quire", instance="a", group="billing", topic="orders"}'
        values: 0.5 0.8 0.5 0.8x10
    alert_rule_test:
      - {alertname: QuireGroupNearRetention, eval_time: 6m, exp_alerts: []}
      - alertname: QuireGroupNearRetention
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, group: billing, topic: orders}
            exp_annotations: {summary: "Messages in topic orders will soon expire before group billing has read them."}

  - name: a group that has just missed messages, not one that did so long ago
    interval: 1m
    input_series:
      - series: 'quire_broker_group_skipped_messages{job="quire", instance="a", group="billing", topic="orders"}'
        values: 0x5 40x84 10 40x20
    alert_rule_test:
      - {alertname: QuireGroupSkipping, eval_time: 4m, exp_alerts: []}
      - alertname: QuireGroupSkipping
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: quire, group: billing, topic: orders}
            exp_annotations: {summary: "Group billing has missed messages in topic orders."}
      - {alertname: QuireGroupSkipping, eval_time: 80m, exp_alerts: []}
      - {alertname: QuireGroupSkipping, eval_time: 100m, exp_alerts: []}

  - name: a queue that stays troubled, not one that is so for a failover
    interval: 1m
    input_series:
      - series: 'quire_broker_queue_troubled{job="quire", instance="a", queue="emails"}'
        values: 0 1 1 0 1x6
    alert_rule_test:
      - {alertname: QuireQueueTroubled, eval_time: 2m, exp_alerts: []}
      - {alertname: QuireQueueTroubled, eval_time: 8m, exp_alerts: []}
      - alertname: QuireQueueTroubled
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, queue: emails}
            exp_annotations: {summary: "Queue emails is finishing nothing, or cannot be counted."}

  - name: an old message under any coordinator, not one that goes through the default retries
    interval: 1m
    input_series:
      - series: 'quire_broker_queue_oldest_seconds{job="quire", instance="a", queue="emails"}'
        values: 1740+60x3 stale
      - series: 'quire_broker_queue_oldest_seconds{job="quire", instance="b", queue="emails"}'
        values: _x4 1980+60x4
      - series: 'quire_broker_queue_oldest_seconds{job="quire", instance="a", queue="invoices"}'
        values: 400+60x8
    alert_rule_test:
      - {alertname: QuireQueueBehind, eval_time: 6m, exp_alerts: []}
      - alertname: QuireQueueBehind
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, queue: emails}
            exp_annotations: {summary: "The oldest message of queue emails is 36m 0s old."}

  - name: new dead letters, not old ones, a missed count, a new coordinator or a redrive
    interval: 1m
    input_series:
      - series: 'quire_broker_queue_dead_messages{job="quire", instance="a", queue="emails"}'
        values: 7x4 stale 7x4 stale
      - series: 'quire_broker_queue_dead_messages{job="quire", instance="b", queue="emails"}'
        values: _x11 7x8 9x20
      - series: 'quire_broker_queue_dead_messages{job="quire", instance="a", queue="invoices"}'
        values: 5x11 0x28
      - series: 'quire_broker_queue_dead_messages{job="quire", instance="a", queue="(other)"}'
        values: 0+1x40
    alert_rule_test:
      - {alertname: QuireDeadLettersGrowing, eval_time: 15m, exp_alerts: []}
      - alertname: QuireDeadLettersGrowing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, queue: emails}
            exp_annotations: {summary: "Queue emails has new dead letters, and 9 in all."}
      - {alertname: QuireDeadLettersGrowing, eval_time: 31m, exp_alerts: []}

  - name: after an outage of the dead-letter topic, only the letters that are new
    interval: 1m
    input_series:
      - series: 'quire_broker_queue_dead_messages{job="quire", instance="a", queue="emails"}'
        values: 7x9 stale _x29 9x20
      - series: 'quire_broker_queue_dead_messages{job="quire", instance="a", queue="invoices"}'
        values: 5x9 stale _x29 5x20
    alert_rule_test:
      - {alertname: QuireDeadLettersGrowing, eval_time: 30m, exp_alerts: []}
      - alertname: QuireDeadLettersGrowing
        eval_time: 42m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, queue: emails}
            exp_annotations: {summary: "Queue emails has new dead letters, and 9 in all."}
      - {alertname: QuireDeadLettersGrowing, eval_time: 52m, exp_alerts: []}

  - name: new dead letters and missed messages of what had no label of its own
    interval: 1m
    input_series:
      - series: 'quire_broker_queue_dead_messages{job="quire", instance="a", queue="emails"}'
        values: _x5 3x5
      - series: 'quire_broker_queue_dead_lettering{job="quire", instance="a", queue="emails"}'
        values: _x5 1x5
      - series: 'quire_broker_queue_dead_messages{job="quire", instance="a", queue="(other)"}'
        values: 40+1x10
      - series: 'quire_broker_queue_dead_lettering{job="quire", instance="a", queue="(other)"}'
        values: 0x5 1x4
      - series: 'quire_broker_group_skipping{job="quire", instance="a", group="(other)", topic="(other)"}'
        values: 0x5 1x4
    alert_rule_test:
      - {alertname: QuireDeadLettersGrowing, eval_time: 4m, exp_alerts: []}
      - {alertname: QuireGroupSkipping, eval_time: 4m, exp_alerts: []}
      - alertname: QuireDeadLettersGrowing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, job: quire, queue: emails}
            exp_annotations: {summary: "Queue emails has new dead letters, and 3 in all."}
          - exp_labels: {severity: warning, job: quire, queue: (other)}
            exp_annotations: {summary: "Queue (other) has new dead letters, and 47 in all."}
      - alertname: QuireGroupSkipping
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: quire, group: (other), topic: (other)}
            exp_annotations: {summary: "Group (other) has missed messages in topic (other)."}
