# Writes what a Debezium connector named shop-connector wrote, to the same topics
# and partitions, on Google's managed Kafka.
name: shop-kafka
source:
  database: projects/my-project/instances/main/databases/shop
  stream: Everything
sink:
  type: kafka
  brokers: [bootstrap.events.us-east1.managedkafka.my-project.cloud.goog:9092]
  sasl: google
  username: tideline@my-project.iam.gserviceaccount.com
  format: debezium
  connector: shop-connector
