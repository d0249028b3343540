# Keeps a replica in another Spanner instance. `tideline verify shop-replica`
# compares the two.
name: shop-replica
source:
  database: projects/my-project/instances/main/databases/shop
  stream: Everything
  snapshot: true
sink:
  type: spanner
  database: projects/my-project/instances/standby/databases/shop
