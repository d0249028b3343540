# Keeps one workflow for each customer, and signals it with each change to that
# customer's row, in order.
name: customer-lifecycle
source:
  database: projects/my-project/instances/main/databases/shop
  stream: Everything
  tables: {include: [Customers]}
sink:
  type: temporal
  workflow: CustomerLifecycle
  taskQueue: customers
  signal: changed
