# Only dist passes flags that change compilation, so the other targets share
# Go's build cache.

VERSION   ?= $(shell scripts/version)
PREFIX    ?= /usr/local
BIN       ?= bin
DIST      ?= dist
PLATFORMS ?= linux/amd64 linux/arm64 darwin/amd64 darwin/arm64
# A release needs no C library, and holds no path of the machine that built it.
DISTENV   ?= CGO_ENABLED=0 GOFLAGS=-trimpath
SEED      ?= 1
FUZZTIME  ?= 10s

LDFLAGS = -X github.com/tideline-cdc/tideline/internal/version.release=$(VERSION)

# The compiler and the tests' servers spend much of their time collecting garbage,
# unless given some room.
ROOMY = GOGC=400
# The packages of tests that start many servers. Each list has the slowest first, so that
# no long one is left to run alone at the end.
CORE = ./e2e/promises ./e2e/production ./e2e/emulator ./e2e/run ./e2e/sick
MORE = ./e2e/replica ./e2e/upgrade ./e2e/guides ./internal/sink/conformance ./internal/dev/cloudtest ./e2e/source ./e2e/product \
	./e2e/cli ./e2e/backlog ./e2e/health ./e2e/chaos ./e2e/bounds
# Any other package, so that a new one cannot be forgotten.
REST = $(filter-out $(shell go list $(CORE) $(MORE)),$(shell go list ./...))
TEST = $(ROOMY) RAPID_SEED=$(SEED) go test -vet=off -p 3 -parallel 3
WITH_DUCKDB = duckdb=$$(scripts/conda duckdb) && PATH="$$duckdb:$$PATH"

.PHONY: build install dist demo demo-replica setup compile test test-more test-engine test-long test-cloud test-kubernetes lint sim sim-race sim-replicas sim-bugs chaos fuzz bench histories clean help

build: ## Build bin/tideline-worker and bin/tideline
	@echo "Building $(BIN)/tideline-worker and $(BIN)/tideline (the first time takes some minutes)"
	@$(ROOMY) go build -ldflags '-w $(LDFLAGS)' -o "$(BIN)/tideline-worker" ./worker
	@$(ROOMY) go build -ldflags '-w $(LDFLAGS)' -o "$(BIN)/tideline" ./starter

install: build ## Copy both programs to PREFIX/bin (PREFIX=/usr/local)
	install -d "$(DESTDIR)$(PREFIX)/bin"
	install -m 755 "$(BIN)/tideline-worker" "$(BIN)/tideline" "$(DESTDIR)$(PREFIX)/bin"

dist: ## Write archives and checksums to dist/ (PLATFORMS=linux/amd64 narrows it)
	$(DISTENV) scripts/dist "$(DIST)" '$(VERSION)' '$(LDFLAGS)' $(PLATFORMS)

.PHONY: .tools/demo
.tools/demo: build
	@go run ./internal/dev/setup temporal spanner
	@go build -ldflags=-w -o $@ ./internal/dev/demo

demo: .tools/demo ## Watch a shop's changes and a bank's transfers flow, on local servers
	@.tools/demo -bin "$(BIN)" stream

demo-replica: .tools/demo ## Copy a live database, kill a worker, and verify the replica
	@.tools/demo -bin "$(BIN)" replica

setup: ## Install what the tests need, if it is missing
	@scripts/setup
	@go run ./internal/dev/setup temporal spanner bigtable firestore pubsub

# Compiling first keeps the compiler from starving the first tests' servers.
# `go list -export` does that without linking anything.
compile:
	@echo "Compiling (the first time takes some minutes)"
	@$(ROOMY) go list -export -test ./... >/dev/null

test: ## Run the tests, on servers that they start
	@$(MAKE) --no-print-directory -j2 setup compile
	@$(TEST) -timeout 18m $(CORE) $(REST)
	@$(MAKE) --no-print-directory sim-race

test-more: setup ## Run the tests of each sink, command and guide, of upgrades and under chaos (needs micromamba)
	@$(WITH_DUCKDB) $(TEST) -timeout 18m $(MORE)
	@$(MAKE) --no-print-directory sim-replicas SEEDS=5

test-engine: ## Run only the engine's tests and a few simulated days, which need no server
	$(TEST) ./internal/engine/... ./internal/order/...

# Only the command line names what test-cloud may reach: a variable of the environment
# does not count. The program gets each as it was typed, and refuses a misspelt one.
TYPED    = $(foreach name,$(.VARIABLES),$(if $(filter command,$(origin $(name))),$(name)))
NAMED    = $(filter-out BIN VERSION,$(TYPED))
AS_TYPED = '$(subst ','\'',$(1)=$(value $(1)))'

test-cloud: $(if $(filter SPANNER_INSTANCE,$(NAMED)),build) ## Prove it on your own SPANNER_INSTANCE=projects/P/instances/I
	$(if $(filter SPANNER_INSTANCE,$(NAMED)),,$(error name a Spanner instance on the command line: \
		make test-cloud SPANNER_INSTANCE=projects/PROJECT/instances/INSTANCE. See docs/reference/test-cloud.md))
	@$(if $(filter TEMPORAL_NAMESPACE,$(NAMED)),,go run ./internal/dev/setup temporal)
	@$(ROOMY) go build -ldflags=-w -buildvcs=false -o .tools/cloudtest ./internal/dev/cloudtest
	@exec .tools/cloudtest -bin "$(BIN)" $(foreach name,$(NAMED),$(call AS_TYPED,$(name)))

test-kubernetes: ## Apply the manifest to a real API server (needs micromamba)
	tools=$$(scripts/conda kubernetes) && PATH="$$tools:$$PATH" go test -vet=off -count=1 -tags kubernetes ./deploy

lint: ## Run golangci-lint, go vet and Temporal's determinism check
	$(ROOMY) golangci-lint run ./...
	$(ROOMY) go vet ./...
	$(ROOMY) go build -C tools/workflowcheck -o ../../.tools/workflowcheck go.temporal.io/sdk/contrib/tools/workflowcheck
	$(ROOMY) .tools/workflowcheck -test=false ./workflows/...

SIMULATE = $(ROOMY) go test ./internal/engine/simulation -vet=off -count=1

sim: SEEDS ?= 1000
sim: DAY ?= 10m
sim: ## Run the engine through simulated bad days (SEEDS=1000 runs, from SEED=1)
	$(SIMULATE) -v -timeout 0 -run TestThePromisesHold -sim.first=$(SEED) -sim.seeds=$(SEEDS) -sim.day=$(DAY)

sim-race: SEEDS ?= 100
sim-race: DAY ?= 40s
sim-race: ## Run SEEDS=100 short bad days under the race detector
	$(SIMULATE) -race -timeout 18m -run TestThePromisesHold -sim.first=$(SEED) -sim.seeds=$(SEEDS) -sim.day=$(DAY)

sim-replicas: SEEDS ?= 200
sim-replicas: DAY ?= 20m
sim-replicas: ## Run a replica through a year's migrations and damage (SEEDS=200 runs)
	$(SIMULATE) -tags replicas -v -timeout 0 -run Year -sim.first=$(SEED) -sim.seeds=$(SEEDS) -sim.day=$(DAY)

sim-bugs: SEEDS ?= 500
sim-bugs: ## Plant each known bug, and require that the simulation catches it within SEEDS=500
	$(SIMULATE) -v -timeout 0 -run PlantedBug -sim.first=$(SEED) -sim.bugs=$(SEEDS)

chaos: SEEDS ?= 5
chaos: ## Run pipelines under random faults (SEEDS=5 runs, from SEED=1)
	go test ./e2e/chaos -v -count=1 -timeout 12h -run TestChaos -chaos.seeds=$(SEEDS) -chaos.first=$(SEED)

test-long: setup ## Run the end-to-end tests with their dearest variants and sizes too
	$(WITH_DUCKDB) $(ROOMY) TIDELINE_TEST_LONG=1 go test -vet=off -p 2 -parallel 3 -timeout 1h $(CORE) $(MORE)

fuzz: ## Run every fuzz target (FUZZTIME=10s each)
	scripts/fuzz $(FUZZTIME)

bench: ## Run the benchmarks (ARGS=-help lists the options)
	go run ./internal/dev/bench $(ARGS)

histories: ## Record the workflow histories that the replay tests read
	go test ./e2e/histories -count=1 -record

clean: ## Remove what the other targets built
	rm -rf bin dist .tools

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-16s %s\n", $$1, $$2 }' Makefile
