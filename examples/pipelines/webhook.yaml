# Calls a service for each change to an order. Each changed row gets a workflow,
# with its history in the Temporal UI.
name: order-events
source:
  database: projects/my-project/instances/main/databases/shop
  stream: Everything
  tables:
    include: [Orders]
sink:
  type: webhook
  url: https://example.com/changes
  signingSecret: hook-key # TIDELINE_SECRET_HOOK_KEY on the worker
  secretHeaders:
    Authorization: hook-token # TIDELINE_SECRET_HOOK_TOKEN
