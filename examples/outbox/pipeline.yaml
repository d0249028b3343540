# Starts one SendReceipt workflow for each row that is inserted into Outbox.
name: outbox
source:
  database: projects/my-project/instances/main/databases/shop
  stream: OutboxEvents
sink:
  type: temporal
  workflow: SendReceipt
  taskQueue: receipts
