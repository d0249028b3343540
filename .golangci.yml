version: "2"
run:
  tests: true
  build-tags:
    - kubernetes
    - replicas
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - lll
    - misspell
    - nilerr
    - nolintlint
    - unconvert
    - usestdlibvars
    - wastedassign
  settings:
    lll:
      tab-width: 4
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      - std-error-handling
formatters:
  enable:
    - gofmt
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
