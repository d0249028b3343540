Name: loose
variables: false
SOURCE:
  database: projects/example.com:p/instances/i/databases/d
  stream: S
  start: 2 days ago
  end: 2036-12-02 01:00 +01:00
  snapshot: no
  heartbeat_interval: 1 min
  role: reader
  priority: HIGH
  tables: {include: Orders}
  columns:
    Orders: {exclude: [Card]}
metadata: {database: projects/p/instances/other/databases/state}
sink:
  type: webhook
  url: https://example.com/${HOME}
  timeout: 1.5s
  signing-secret: key
  headers: {X-Origin: "${HOME}"}
  secretHeaders: {Authorization: token}
sequencing: Express
onBadChange: dead_letter
resumeDuration: 1m30s
failoverTimeout: 9s
limits: {keysInFlight: 7, heldKeys: 8.0, queuedBytes: 256 MiB}
