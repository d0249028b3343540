# A typed changelog of every table, as Parquet files on Cloud Storage.
name: history
source:
  database: projects/my-project/instances/main/databases/shop
  stream: Everything
  snapshot: true
sink:
  type: parquet
  url: gs://my-bucket/history
