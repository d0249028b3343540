# A Tideline pipeline. `tideline run FILE --emulator SCHEMA.sql` tries it as it
# is, on your own DDL. Commented lines show defaults, or else an example.

# name: orders                    # the pipeline's workflow ID

source:
  database: projects/my-project/instances/my-instance/databases/my-database
  stream: Everything              # from CREATE CHANGE STREAM Everything FOR ALL
  # start: now                    # or "1h ago", or 2026-12-01T00:00:00Z
  # end: 2036-12-02T00:00:00Z     # inclusive; without it the pipeline runs on
  # snapshot: false               # true copies the existing rows first
  # wholeRows: true               # fills each update with the rest of its row
  # tables:
  #   exclude: [AuditLog]         # or include
  # columns:
  #   Customers:
  #     exclude: [CardNumber]
  # role: reader                  # for fine-grained access control
  # priority: low                 # low, medium or high
  # heartbeatInterval: 5s

# The other types, and the field that each needs:
#   webhook     url: https://example.com/changes
#   spanner     database: projects/P/instances/I/databases/D
#   postgres    url: postgres://user@host:5432/database
#   bigtable    table: projects/P/instances/I/tables/T
#   firestore   database: projects/P/databases/(default)
#   pubsub      topic: projects/P/topics/T
#   kafka       brokers: [host:9092]
#   bigquery    dataset: projects/P/datasets/D
#   parquet     url: gs://bucket/prefix
#   temporal    workflow: OnChange, and its taskQueue
sink:
  type: jsonl
  path: changes.jsonl             # on the worker, under TIDELINE_FILE_ROOT
  # timeout: 30s                  # for one write

# metadata:                       # positions and queues; created if missing
#   database: projects/my-project/instances/my-instance/databases/tideline

# auto shows each changed row in Temporal while the stream is calm, and goes in bulk
# when it is not. Choose transaction to keep transactions whole.
sequencing: auto

# onBadChange: hold               # or deadLetter
# resumeDuration: 5s              # the pause between looks for new partitions
# failoverTimeout: 6s             # how long a worker may be silent

# limits:
#   keysInFlight: 20
#   heldKeys: 200
#   queuedBytes: 1GiB
