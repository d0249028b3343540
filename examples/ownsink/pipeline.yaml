name: printed
source:
  database: projects/my-project/instances/main/databases/shop
  stream: Everything
sink:
  type: printer # the name in activities.Options.Sinks
  options:
    prefix: "shop:"
