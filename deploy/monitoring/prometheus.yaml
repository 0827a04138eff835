# An example of Prometheus's configuration, for one cluster.
#
# The targets are the nodes that `make up` starts, as a container on the network
# quire_default sees them. For another cluster, list every node's --http address.
#
# Put ca.crt and monitor/ from `quire security init` in tls/, beside this file,
# where Prometheus's user can read them. That certificate opens /metrics and nothing else.
# For a cluster without TLS, leave out `scheme` and `tls_config`.

global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: quire
    scheme: https
    tls_config:
      ca_file: tls/ca.crt
      cert_file: tls/monitor/tls.crt
      key_file: tls/monitor/tls.key
      # Every node's certificate has this name, whatever its address.
      server_name: quire-node
    static_configs:
      - targets: [metastore-1:7680, metastore-2:7680, metastore-3:7680, bookie-1:7680, bookie-2:7680, bookie-3:7680, broker-1:7680, broker-2:7680]
