variables: true
source:
  database: projects/${PROJECT}/instances/i/databases/d
  stream: S
sink:
  type: jsonl
  path: ${WHOSE}-$${WHOSE}.jsonl
