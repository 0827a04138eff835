# Alert rules for Prometheus. docs/reference/metrics.md says what to do about each.
#
# They take one job to be one cluster, and a job's name to begin with "quire".
# Critical means that clients are affected, or that messages are lost.

groups:
  - name: quire-availability
    rules:
      - alert: QuireNodeDown
        expr: up{job=~"quire.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot be scraped."}

      - alert: QuireNoLeader
        expr: max by (job) (quire_metastore_is_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "The metastore has no leader."}

      - alert: QuireBrokerCutOff
        expr: quire_broker_metastore_reachable == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Broker {{ $labels.instance }} cannot reach the metastore."}

      - alert: QuirePartitionsUnserved
        expr: max by (job) (quire_metastore_unserved_partitions) > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $value }} partitions are not being served."}

      - alert: QuirePartitionsStalled
        expr: sum by (job) (quire_broker_stalled_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $value }} partitions are refusing writes."}

      - alert: QuireClusterDegraded
        expr: max by (job) (quire_metastore_cluster_healthy) == 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "It is not safe to stop another node."}

      - alert: QuireFrequentElections
        expr: max by (job) (changes(quire_metastore_raft_term[30m])) > 5
        labels: {severity: warning}
        annotations: {summary: "The metastore keeps holding elections."}

      - alert: QuireNodesFlapping
        expr: sum by (job) (increase(quire_metastore_node_failures_total[30m])) > 5
        labels: {severity: warning}
        annotations: {summary: "Nodes keep being taken for dead."}

      - alert: QuireCertificateExpiring
        expr: quire_tls_certificate_expiry_timestamp_seconds - time() < 14 * 24 * 3600
        labels: {severity: warning}
        annotations: {summary: "The certificate of {{ $labels.instance }} expires within two weeks."}

      - alert: QuireWrongClock
        expr: max by (job) (quire_metastore_wrong_clocks) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The clocks of {{ $value }} nodes are wrong."}

      - alert: QuireConnectionsRefused
        expr: sum by (job, instance) (increase(quire_broker_dismissed_connections_total{reason="refused"}[5m])) > 0
        labels: {severity: critical}
        annotations: {summary: "Broker {{ $labels.instance }} is full, and refuses connections."}

  - name: quire-data
    rules:
      # A gap stays until retention passes it, so only a new one alerts. A node that
      # does not lead may still be replaying its log.
      - alert: QuireMessagesLost
        expr: |
          max by (job) (quire_metastore_gaps and quire_metastore_is_leader == 1)
            > min_over_time(max by (job) (quire_metastore_gaps and quire_metastore_is_leader == 1)[1h:1m])
        labels: {severity: critical}
        annotations: {summary: "There is a new gap: messages have been lost, or may have."}

      - alert: QuireLedgersUnreadable
        expr: max by (job) (quire_metastore_unreadable_ledgers) > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $value }} ledgers have no copy on a live bookie."}

      - alert: QuireRepairStuck
        expr: |
          max by (job) (quire_metastore_under_replicated_ledgers) > 0
            unless sum by (job) (increase(quire_metastore_repaired_copies_total[10m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} ledgers are short of replicas, and none is being repaired."}

      - alert: QuireBookieUnwritable
        expr: quire_bookie_read_only == 1 or quire_bookie_offline == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Bookie {{ $labels.instance }} takes no writes."}

      - alert: QuireDiskDamage
        expr: increase(quire_bookie_damaged_entries_total[1h]) > 0 or increase(quire_bookie_failed_reads_total[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: "Bookie {{ $labels.instance }} has met damage or read errors."}

      - alert: QuireBookieDiskLow
        expr: quire_bookie_disk_free_bytes / (quire_bookie_disk_free_bytes + quire_bookie_disk_used_bytes) < 0.2
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Bookie {{ $labels.instance }} has {{ $value | humanizePercentage }} of its space left."}

      - alert: QuireMetastoreDiskLow
        expr: quire_metastore_disk_free_bytes < 256 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Metastore node {{ $labels.instance }} has {{ $value | humanize1024 }}B of disk left."}

  - name: quire-speed
    rules:
      - alert: QuireSlowSyncs
        expr: histogram_quantile(0.99, rate(quire_bookie_sync_duration_seconds_bucket[5m])) > 0.256
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The disk of bookie {{ $labels.instance }} is slow to sync."}

      - alert: QuireSlowAcks
        expr: histogram_quantile(0.99, rate(quire_broker_ack_duration_seconds_bucket[5m])) > 1.024
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Broker {{ $labels.instance }} is slow to acknowledge messages."}

      - alert: QuireGroupLagging
        expr: max by (job, group, topic) (quire_broker_group_lag_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Group {{ $labels.group }} is {{ $value | humanizeDuration }} behind in topic {{ $labels.topic }}."}

      - alert: QuireGroupNearRetention
        expr: max by (job, group, topic) (quire_broker_group_retention_used_ratio) >= 0.75
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Messages in topic {{ $labels.topic }} will soon expire before group {{ $labels.group }} has read them."}

      # The count stays until a seek, so only a rise alerts. It dips while a partition moves, so it is
      # compared with the most that it had been. That of "(other)" changes with the groups that it stands for,
      # so brokers also say which groups they have seen skipping.
      - alert: QuireGroupSkipping
        expr: |
          sum by (job, group, topic) (quire_broker_group_skipped_messages{group!="(other)"}) > 0
            unless sum by (job, group, topic) (quire_broker_group_skipped_messages)
              <= max_over_time(sum by (job, group, topic) (quire_broker_group_skipped_messages)[10m:1m] offset 1h)
          or max by (job, group, topic) (quire_broker_group_skipping) > 0
        labels: {severity: critical}
        annotations: {summary: "Group {{ $labels.group }} has missed messages in topic {{ $labels.topic }}."}

  # A queue's series move from broker to broker with its coordinator.
  - name: quire-queues
    rules:
      - alert: QuireQueueTroubled
        expr: max by (job, queue) (quire_broker_queue_troubled) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Queue {{ $labels.queue }} is finishing nothing, or cannot be counted."}

      - alert: QuireQueueBehind
        expr: max by (job, queue) (quire_broker_queue_oldest_seconds) > 1800
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The oldest message of queue {{ $labels.queue }} is {{ $value | humanizeDuration }} old."}

      # The count is missing while the dead-letter topic is out of reach, so it is compared with
      # the last that was known. That of "(other)" changes with the queues that it stands for, and a
      # queue that has only just got its own label has no history, so brokers also say whose count they saw grow.
      - alert: QuireDeadLettersGrowing
        expr: |
          max by (job, queue) (quire_broker_queue_dead_messages{queue!="(other)"})
            > last_over_time(max by (job, queue) (quire_broker_queue_dead_messages)[6h:1m] offset 10m)
          or max by (job, queue) (quire_broker_queue_dead_messages)
            and max by (job, queue) (quire_broker_queue_dead_lettering) > 0
        labels: {severity: warning}
        annotations: {summary: "Queue {{ $labels.queue }} has new dead letters, and {{ $value }} in all."}
