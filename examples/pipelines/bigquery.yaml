# Copies the existing rows and every later change into TABLE_changelog, with a
# view TABLE_latest. The stream must capture NEW_ROW or NEW_ROW_AND_OLD_VALUES.
name: shop-warehouse
source:
  database: projects/my-project/instances/main/databases/shop
  stream: Everything
  snapshot: true
sink:
  type: bigquery
  dataset: projects/my-project/datasets/shop
