# Keeps a PostgreSQL replica, existing rows included, without the card numbers.
name: reporting
source:
  database: projects/my-project/instances/main/databases/shop
  stream: Everything
  snapshot: true
  priority: low
  columns:
    Customers:
      exclude: [CardNumber]
sink:
  type: postgres
  url: postgres://tideline@db.example.com:5432/reporting
  passwordSecret: reporting # TIDELINE_SECRET_REPORTING on the worker
