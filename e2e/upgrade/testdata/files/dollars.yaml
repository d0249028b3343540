# ${UNSET} and the like are plain text here.
variables: false
$schema: ${HOME}/pipeline.schema.json
source: {database: projects/p/instances/i/databases/d, stream: S}
sink:
  type: mine
  options:
    template: ${HOME} ${UNSET} $${HOME} $HOME $$ ${
