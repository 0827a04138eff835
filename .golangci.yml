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
          files: ["${base-path}/client/**", "${base-path}/internal/**", "!$test"]
          deny:
            - pkg: github.com/quire-mq/quire/broker
            - pkg: github.com/quire-mq/quire/bookie
            - pkg: github.com/quire-mq/quire/metastore
            - pkg: github.com/quire-mq/quire/ledger
  exclusions:
    generated: lax
    paths:
      - internal/gen/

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
