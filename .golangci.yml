version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - errorlint
    - gocritic
    - intrange
    - lll
    - misspell
    - modernize
    - nolintlint
    - revive
    - thelper
    - unconvert
    - unparam
    - usetesting
    - wastedassign
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
    depguard:
      # The roles and the client meet only over Thrift; broker alone imports ledger.
      rules:
        broker:
          files: ["${base-path}/broker/**", "!$test"]
          deny:
            - pkg: github.com/quire-mq/quire/bookie
            - pkg: github.com/quire-mq/quire/metastore
            - pkg: github.com/quire-mq/quire/client
        # Within the broker, imports only go down. Any folder that is not named here is an adapter, and calls access.
        broker-adapters:
          files:
            - "${base-path}/broker/internal/**"
            - "!${base-path}/broker/internal/{access,backlog,topics,group,queue,cluster,tokens,txn,messages,route,catalog,cache,clock,dedup,entry,fault,owned,partition}/**"
            - "!$test"
          deny:
            - pkg: github.com/quire-mq/quire/broker/internal/topics
            - pkg: github.com/quire-mq/quire/broker/internal/group
            - pkg: github.com/quire-mq/quire/broker/internal/queue
            - pkg: github.com/quire-mq/quire/broker/internal/cluster
            - pkg: github.com/quire-mq/quire/broker/internal/tokens
            - pkg: github.com/quire-mq/quire/broker/internal/txn
            - pkg: github.com/quire-mq/quire/broker/internal/messages
            - pkg: github.com/quire-mq/quire/broker/internal/route
            - pkg: github.com/quire-mq/quire/broker/internal/catalog
            - pkg: github.com/quire-mq/quire/broker/internal/partition
        broker-access:
          files: ["${base-path}/broker/internal/**", "!$test"]
          deny:
            - pkg: github.com/quire-mq/quire/broker/internal/thriftapi
            - pkg: github.com/quire-mq/quire/broker/internal/kafka
            - pkg: github.com/quire-mq/quire/broker/internal/console
        broker-services:
          files:
            - "${base-path}/broker/internal/{backlog,topics,group,queue,cluster,tokens,txn,messages,route,catalog,cache,clock,dedup,entry,fault,owned,partition}/**"
            - "!$test"
          deny:
            - pkg: github.com/quire-mq/quire/broker/internal/access
        broker-messages:
          files:
            - "${base-path}/broker/internal/{messages,route,catalog,cache,clock,dedup,entry,fault,owned,partition}/**"
            - "!$test"
          deny:
            - pkg: github.com/quire-mq/quire/broker/internal/backlog
            - pkg: github.com/quire-mq/quire/broker/internal/topics
            - pkg: github.com/quire-mq/quire/broker/internal/group
            - pkg: github.com/quire-mq/quire/broker/internal/queue
            - pkg: github.com/quire-mq/quire/broker/internal/cluster
            - pkg: github.com/quire-mq/quire/broker/internal/tokens
            - pkg: github.com/quire-mq/quire/broker/internal/txn
        broker-route:
          files:
            - "${base-path}/broker/internal/{route,catalog,cache,clock,dedup,entry,fault,owned,partition}/**"
            - "!$test"
          deny:
            - pkg: github.com/quire-mq/quire/broker/internal/messages
        broker-partition:
          files:
            - "${base-path}/broker/internal/{catalog,cache,clock,dedup,entry,fault,owned,partition}/**"
            - "!$test"
          deny:
            - pkg: github.com/quire-mq/quire/broker/internal/route
        bookie:
          files: ["${base-path}/bookie/**", "!$test"]
          deny:
            - pkg: github.com/quire-mq/quire/broker
            - pkg: github.com/quire-mq/quire/metastore
            - pkg: github.com/quire-mq/quire/ledger
            - pkg: github.com/quire-mq/quire/client
        metastore:
          files: ["${base-path}/metastore/**", "!$test"]
          deny:
            - pkg: github.com/quire-mq/quire/broker
            - pkg: github.com/quire-mq/quire/bookie
            - pkg: github.com/quire-mq/quire/ledger
            - pkg: github.com/quire-mq/quire/client
        ledger:
          files: ["${base-path}/ledger/**", "!$test"]
          deny:
            - pkg: github.com/quire-mq/quire/broker
            - pkg: github.com/quire-mq/quire/bookie
            - pkg: github.com/quire-mq/quire/metastore
            - pkg: github.com/quire-mq/quire/client
        client:
          files: ["${base-path}/client/**", "${base-path}/internal/**", "!${base-path}/internal/testcluster/**", "!$test"]
          deny:
            - pkg: github.com/quire-mq/quire/broker
            - pkg: github.com/quire-mq/quire/bookie
            - pkg: github.com/quire-mq/quire/metastore
            - pkg: github.com/quire-mq/quire/ledger
  exclusions:
    generated: lax
    paths:
      - internal/gen/
    rules:
      # The limit of 120 columns is the product's. A test's table often reads best with one case on each line.
      - linters: [lll]
        path: (_test\.go$|^integration/|^internal/testcluster/|/disktest/|^client/examples/)

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/quire-mq/quire
  exclusions:
    paths:
      - internal/gen/

issues:
  max-issues-per-linter: 0
  max-same-issues: 0

run:
  allow-parallel-runners: true
