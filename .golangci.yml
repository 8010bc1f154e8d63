version: "2"

linters:
  default: standard
  enable:
    - errorlint
    - gocritic
    - misspell
    - nolintlint
    - revive
    - unconvert
  settings:
    nolintlint:
      require-explanation: true
      require-specific: true
      allow-unused: true # what a linter finds depends on GOOS
  exclusions:
    presets:
      - std-error-handling # Close, Flush, printing and removing files
    rules:
      - linters: [errcheck]
        source: '^\s*defer .*\.Free\(\)'
      - linters: [revive]
        text: "^unused-parameter:"
        path: _test\.go$

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
