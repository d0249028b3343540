# Publishes every change with an ordering key. One that Pub/Sub cannot take goes
# to the dead letters, and its row goes on.
name: shop-feed
source:
  database: projects/my-project/instances/main/databases/shop
  stream: Everything
sink:
  type: pubsub
  topic: projects/my-project/topics/shop-changes
  endpoint: us-east1-pubsub.googleapis.com:443
onBadChange: deadLetter
