# Temporal with its UI, the Spanner emulator with a sample database, and a worker.
# Both servers keep their data in memory, and every port is on loopback.
#
#   docker compose up --build --wait
#   docker compose exec worker tideline start /etc/tideline/orders.yaml
#   docker compose exec worker tail -F orders.jsonl
#
# The UI is at http://127.0.0.1:8233. To write rows of your own, set
# SPANNER_EMULATOR_HOST=127.0.0.1:9010 and use projects/local/instances/dev/databases/shop.
name: tideline

services:
  temporal:
    image: temporalio/temporal:1.8.0
    command:
      - server
      - start-dev
      - --ip=0.0.0.0
      - --dynamic-config-value=history.transferProcessorMaxPollRPS=1000
      - --dynamic-config-value=history.timerProcessorMaxPollRPS=1000
      - --dynamic-config-value=system.forceSearchAttributesCacheRefreshOnRead=false
      - --dynamic-config-value=matching.numTaskqueueReadPartitions=1
      - --dynamic-config-value=matching.numTaskqueueWritePartitions=1
      - --dynamic-config-value=frontend.enableServerVersionCheck=false
      - --dynamic-config-value=history.MaxBufferedQueryCount=100
    ports:
      - 127.0.0.1:7233:7233
      - 127.0.0.1:8233:8233
    healthcheck:
      test: [CMD, temporal, operator, namespace, describe, --namespace=default, --address=127.0.0.1:7233]
      interval: 5s
      timeout: 5s
      start_period: 60s

  spanner:
    build:
      context: .
      target: emulator
    ports:
      - 127.0.0.1:9010:9010 # gRPC
      - 127.0.0.1:9020:9020 # REST
    healthcheck:
      test: [CMD, /busybox, wget, -q, -O, /dev/null, "http://127.0.0.1:9020/v1/projects/local/instanceConfigs"]
      interval: 5s
      timeout: 5s
      start_period: 60s

  # The emulator starts empty. This makes an instance, a database and a first
  # row, and may run again: 409 means that a thing is there already.
  sample:
    image: curlimages/curl:8.11.1
    depends_on:
      spanner:
        condition: service_healthy
    environment:
      API: http://spanner:9020/v1
    entrypoint: [sh, -euc]
    command:
      - |
        post() {
          answer=$$(curl -sS -w '%{http_code}' -d "$$2" "$$API/$$1")
          case $$answer in
            *200 | *409) echo "$$answer" ;;
            *) echo "$$1: $$answer" >&2; return 1 ;;
          esac
        }
        post projects/local/instances '{"instanceId": "dev",
          "instance": {"config": "projects/local/instanceConfigs/emulator-config", "nodeCount": 1}}'
        post projects/local/instances/dev/databases '{"createStatement": "CREATE DATABASE shop", "extraStatements": [
          "CREATE TABLE Orders (Id INT64 NOT NULL, Status STRING(MAX), Total NUMERIC) PRIMARY KEY (Id)",
          "CREATE CHANGE STREAM Everything FOR ALL"]}'
        session=$$(post projects/local/instances/dev/databases/shop/sessions '{}' | grep -o 'projects/[^"]*')
        post "$$session:commit" '{"singleUseTransaction": {"readWrite": {}}, "mutations": [
          {"insert": {"table": "Orders", "columns": ["Id", "Status", "Total"], "values": [["1", "placed", "19.99"]]}}]}'

  worker:
    build:
      context: .
      target: worker # which has the health check
    depends_on:
      temporal:
        condition: service_healthy
      sample:
        condition: service_completed_successfully
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      SPANNER_EMULATOR_HOST: spanner:9010
      SPANNER_DISABLE_BUILTIN_METRICS: "true"
      TIDELINE_METRICS_ADDRESS: 0.0.0.0:9464
    ports:
      - 127.0.0.1:9464:9464 # /metrics, /healthz, /readyz
    volumes:
      - output:/data
    configs:
      - source: orders
        target: /etc/tideline/orders.yaml
    stop_grace_period: 30s
    restart: on-failure

configs:
  orders:
    content: |
      name: orders
      source:
        database: projects/local/instances/dev/databases/shop
        stream: Everything
        snapshot: true
      sink:
        type: jsonl
        path: orders.jsonl

volumes:
  output:
