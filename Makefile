# build, run and test need only Go and make. The other targets install or name
# what else they need.

GO       ?= go
BINARY   := bin/quire
PYTHON   ?= python3
FUZZTIME ?= 3s
MUTANTS  ?= all
ROUNDS   ?= 3
BENCH    ?= .
SYSTEMS  ?=
BASELINE ?=
BACKLOG  ?= 1GB
SCALE    ?= 0.1
VERSION  ?= $(shell git describe --tags --always --dirty 2>/dev/null)

# Every target compiles as a release does, so that they share Go's build cache.
export CGO_ENABLED := 0
export GOFLAGS     := $(shell $(GO) env GOFLAGS) -trimpath

# The cluster in containers: its image, its Compose project, and the first broker's port.
IMAGE   ?= quire:local
PROJECT ?= quire
PORT    ?= 7650
CLUSTER := IMAGE='$(IMAGE)' PROJECT='$(PROJECT)' PORT='$(PORT)' deploy/cluster.sh

# A chaos run. With no SEED it draws one.
SEED     ?=
DURATION ?= 3m
FAULTS   ?= all

# These keep their heavy dependencies out of the main module.
MODULES := deploy/check integration/bench integration/chaos integration/console integration/kafkaclients

# This workspace has the main module and that of the chaos trials, so that one command can test both.
WORKSPACE := $(CURDIR)/integration/chaos/go.work

LINT_VERSION := 2.15.0
# Tests that need more than Go are behind these build tags.
TAGS := python,module,compose,containers,overload,promtool,upgrade

.PHONY: build build-race run demo image up scale-bookies scale-brokers down destroy chaos mutants \
	test test-race test-python test-languages test-module test-upgrade test-compose test-containers \
	test-kubernetes test-overload test-monitoring test-console test-kafka bench \
	fuzz vet lint check-tidy generate check-generated clean help need-thrift need-docker

build: ## Build bin/quire, a static binary
	$(GO) build -ldflags '-X github.com/quire-mq/quire/internal/node.version=$(VERSION)' -o '$(BINARY)' ./cmd/quire

run: build ## Start the all-in-one server, with its data in ./quire-data
	$(BINARY) serve

demo: build ## Show a cluster of real processes losing and gaining nodes under load
	$(BINARY) demo

image: need-docker ## Build the container image IMAGE, pulling nothing
	GOOS=linux GOARCH=$$(docker version --format '{{.Server.Arch}}') $(MAKE) --no-print-directory build BINARY=bin/linux/quire
	docker build --quiet --file deploy/Dockerfile --tag '$(IMAGE)' .

up: build image ## Start a cluster in containers, and build bin/quire to use it (needs Docker and Compose)
	@$(CLUSTER) up

scale-bookies: ## Give it N bookies, draining those that go
	@$(CLUSTER) scale bookie '$(N)'

scale-brokers: ## Give it N brokers, draining those that go
	@$(CLUSTER) scale broker '$(N)'

down: ## Stop it, and keep its data and its size
	@$(CLUSTER) down

destroy: ## Stop it, and delete its data
	@$(CLUSTER) destroy

# Not go run, which would not pass a signal on, and so would leave the containers behind.
# Its image is built with an overlay of Go's library, through which a run sets clocks wrong and slows syncs.
chaos: need-docker ## Check the guarantees in containers, through FAULTS drawn from SEED for DURATION (needs Linux, root, Docker and nftables)
	overlay=$$($(GO) -C integration/chaos run ./overlay '$(CURDIR)/bin/overlay') && \
		GOFLAGS="$$GOFLAGS -overlay=$$overlay" $(MAKE) --no-print-directory image IMAGE='$(IMAGE)-chaos'
	$(GO) -C integration/chaos build -o '$(CURDIR)/bin/chaos' .
	@exec bin/chaos -image '$(IMAGE)-chaos' -seed '$(SEED)' -duration '$(DURATION)' -faults '$(FAULTS)'

# Go's test cache cannot see the sources of the binary that tests run, hence -count=1. "make vet" does the vetting.
GOTEST := $(GO) test -count=1 -vet=off

# Most tests wait more than they compute, so two packages run at once, in the order given. A third starves the
# clusters. So would e2e, which starts many processes, and so it goes first, beside the small packages. The chaos
# trials fall behind their own load beside the guarantees, and so come after those.
TEST_ORDER := ./integration/e2e ./internal/... ./bookie/... ./broker/... ./cmd/... ./ledger/... ./metastore/... \
	./integration/guarantees ./client/... ./integration/access ./integration/queues ./integration/chaos/... ./...

# These run the binary that QUIRE_TEST_BINARY names. Without it, each package that needs one links its own.
BINARY_TESTS := test test-python test-languages test-module test-upgrade test-overload test-monitoring test-console \
	test-kafka
$(BINARY_TESTS): build
$(BINARY_TESTS): export QUIRE_TEST_BINARY := $(abspath $(BINARY))

test: ## Run the tests that need only Go
	GOWORK='$(WORKSPACE)' $(GOTEST) -short -p 2 $(TEST_ORDER)

# The packages that start many clusters run one at a time. Under the detector one of them takes all the processors, and
# nodes that are starved for seconds rightly take each other for dead. api and mutants only read the source.
test-race: export QUIRE_TEST_BINARY := $(abspath $(BINARY))-race
test-race: build-race ## Run them under the race detector (needs a C compiler)
	export CGO_ENABLED=1 GOWORK='$(WORKSPACE)'; \
	$(GOTEST) -race -p 2 $$($(GO) list ./... | grep -v -e /integration/ -e '/quire/client$$'); others=$$?; \
	$(GOTEST) -race -p 1 ./client $$($(GO) list ./integration/... ./integration/chaos/... | grep -v -e /api$$ -e /mutants$$) && exit $$others

# This compiles the tests too, on every processor, which "go test -p 1" would not use.
build-race:
	CGO_ENABLED=1 $(GO) build -race -o '$(BINARY)-race' ./cmd/quire
	CGO_ENABLED=1 GOWORK='$(WORKSPACE)' $(GO) list -race -export -test -deps work >/dev/null

test-python: need-thrift ## Test the Python example (needs Thrift's compiler and Python library)
	@$(PYTHON) -c 'import thrift.transport.TSocket' 2>/dev/null || { \
		echo "$(PYTHON) lacks Thrift's library: pip install thrift, or apt-get install python3-thrift and set PYTHON=/usr/bin/python3" >&2; \
		exit 1; }
	PYTHON='$(PYTHON)' $(GOTEST) -tags python -run '^TestPython' ./integration/e2e

test-languages: need-thrift ## Test Thrift clients in Java, C++, Ruby and PHP (needs those, and Debian's Thrift libraries for them)
	$(GOTEST) -tags python -run '^TestThrift' ./integration/e2e

test-module: ## Test that another module can use client and quiretest (needs git)
	@command -v git >/dev/null || { echo 'this target needs git' >&2; exit 1; }
	$(GO) mod download
	$(GOTEST) -tags module -run '^TestAnotherModule' ./integration/e2e

test-upgrade: ## Upgrade a cluster of the last release, node by node under load (needs git, and the repository's history)
	$(GOTEST) -tags upgrade ./integration/upgrade

test-compose: need-docker ## Test up, scaling and down, on a cluster of its own (needs Docker and Compose)
	$(GOTEST) -tags compose ./integration/compose

test-containers: image ## Test the harness that chaos uses (needs what chaos does)
	GOWORK='$(WORKSPACE)' $(GOTEST) -tags containers ./integration/chaos/internal/containers -image '$(IMAGE)'

test-overload: ## Flood a server whose memory is capped with misbehaving clients (needs Linux)
	$(GOTEST) -tags overload ./integration/overload

test-monitoring: ## Check the metrics, alerts and dashboard with Prometheus (needs prometheus and promtool)
	@command -v promtool >/dev/null || { echo 'this target needs Prometheus: apt-get install prometheus' >&2; exit 1; }
	$(GOTEST) -tags promtool -run Prom ./integration/monitoring

test-console: ## Test the console in a headless browser (needs Chromium)
	$(GO) -C integration/console test -count=1 ./...

KAFKA_PACKAGES := kcat python3-kafka python3-confluent-kafka python3-snappy python3-lz4 python3-zstandard rsyslog rsyslog-kafka iproute2

# With no package named, go test prints the suites' counts even when they pass.
test-kafka: ## Run Kafka clients and their own test suites (needs Linux, and Debian's packages of the clients)
	@dpkg -s $(KAFKA_PACKAGES) >/dev/null 2>&1 || { echo 'this target needs: apt-get install $(KAFKA_PACKAGES)' >&2; exit 1; }
	$(GO) -C integration/kafkaclients test -count=1 -vet=off -timeout 20m

test-kubernetes: ## Check the Kubernetes manifests against the API's types
	$(GO) -C deploy/check test -count=1 ./...

# BENCH is a pattern of benchmarks, such as Throughput or 'Failover|Rebalance', and SYSTEMS one of the systems that take
# turns, such as Quire. BASELINE is the path of another build of quire, which then takes turns too. SCALE is the
# fraction of their full sizes at which the Scale benchmarks run.
bench: build ## Run ROUNDS of each benchmark that matches BENCH (needs Linux, and 35 GB of disk for all)
	$(GO) -C integration/bench test -run '^$$' -bench '$(BENCH)' -timeout 0 -rounds $(ROUNDS) -systems '$(SYSTEMS)' \
		-quire '$(abspath $(BINARY))' -baseline '$(abspath $(BASELINE))' -backlog $(BACKLOG) -scale $(SCALE) \
		-chart '$(CURDIR)/bin/bench.svg'

mutants: ## Break the product one way at a time, and check that a test catches each (MUTANTS=sample runs a few)
	$(GO) test -count=1 -v -timeout 30m ./integration/mutants -mutants $(MUTANTS)

fuzz: ## Run each fuzz target for FUZZTIME
	@set -e; for dir in $$($(GO) list -f '{{.Dir}}' ./...); do \
		for target in $$(sed -n 's/^func \(Fuzz[A-Za-z0-9_]*\)(.*/\1/p' "$$dir"/*.go); do \
			echo "$$target"; \
			$(GO) test -run '^$$' -fuzz "^$$target\$$" -fuzztime $(FUZZTIME) "$$dir"; \
		done; \
	done

vet: ## Run go vet
	$(GO) vet -tags $(TAGS) ./...
	set -e; for module in $(MODULES); do $(GO) -C $$module vet -tags $(TAGS) ./...; done

lint: ## Run golangci-lint, installing it into bin/ if need be
	@set -e; export PATH="$(CURDIR)/bin:$$PATH"; \
	if [ "$$(golangci-lint version --short 2>/dev/null)" != $(LINT_VERSION) ]; then \
		echo 'installing golangci-lint $(LINT_VERSION) into bin/' >&2; \
		GOBIN='$(CURDIR)/bin' $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(LINT_VERSION); \
		hash -r; \
	fi; \
	golangci-lint run --build-tags $(TAGS) ./...; \
	for module in $(MODULES); do (cd $$module && golangci-lint run --build-tags $(TAGS) ./...); done

check-tidy: ## Check that go.mod and go.sum are tidy
	$(GO) mod tidy -diff
	set -e; for module in $(MODULES); do $(GO) -C $$module mod tidy -diff; done

generate: need-thrift ## Regenerate internal/gen from the .thrift files (needs Thrift's compiler, 0.17)
	internal/gen/generate.sh

# The script writes beside itself, so it runs on a copy and the checkout stays as it is.
check-generated: need-thrift ## Check that internal/gen is current
	@set -e; copy=$$(mktemp -d); trap 'rm -rf "$$copy"' EXIT; \
	tar cf - */*.thrift internal/gen/generate.sh | tar xf - -C "$$copy"; \
	"$$copy"/internal/gen/generate.sh; \
	diff -rq internal/gen "$$copy"/internal/gen || { echo 'internal/gen is out of date: run make generate' >&2; exit 1; }

clean: ## Remove bin/
	rm -rf bin

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' Makefile

need-thrift:
	@command -v thrift >/dev/null || { echo "this target needs Thrift's compiler: apt-get install thrift-compiler" >&2; exit 1; }

need-docker:
	@command -v docker >/dev/null || { echo 'this target needs Docker' >&2; exit 1; }
	@docker info >/dev/null 2>&1 || { echo 'the Docker engine does not answer: see docker info' >&2; exit 1; }
