version: "2"

run:
  build-tags: [e2e]

linters:
  enable:
    - bodyclose
    - depguard
    - errorlint
    - exhaustive
    - forbidigo
    - gocritic
    - misspell
    - nilerr
    - nilnil
    - noctx
    - nolintlint
    - revive
    - thelper
    - unconvert
    - unparam
    - usetesting
  settings:
    errcheck:
      exclude-functions: [fmt.Fprint, fmt.Fprintf, fmt.Fprintln]
    exhaustive:
      default-signifies-exhaustive: true
    nolintlint:
      require-explanation: true
      require-specific: true
    forbidigo:
      analyze-types: true
      forbid:
        - pattern: ^(unix|syscall)\.(Kill|Tgkill|PidfdSendSignal|Ptrace.*)$|^os\.Process\.(Kill|Signal)$
          msg: only runtime/kill signals or traces a process
    depguard:
      rules:
        runtime:
          list-mode: lax
          files: ["${base-path}/runtime/**"]
          allow: [github.com/criguard/criguard/runtime/]
          deny:
            - {pkg: github.com/criguard/criguard, desc: runtime imports nothing else of ours}
        timeouts:
          list-mode: lax
          files: ["${base-path}/timeouts/**"]
          allow: [github.com/criguard/criguard/proto/, github.com/criguard/criguard/timeouts]
          deny:
            - {pkg: github.com/criguard/criguard, desc: timeouts imports only proto}
            - {pkg: k8s.io, desc: timeouts stays cheap for clients to import}
        handlers:
          list-mode: lax
          files:
            - "${base-path}/shim/internal/execsync/**"
            - "${base-path}/shim/internal/health/**"
            - "${base-path}/shim/internal/stats/**"
            - "${base-path}/shim/internal/relist/**"
            - "${base-path}/shim/internal/stops/**"
          allow:
            - github.com/criguard/criguard/shim/config
            - github.com/criguard/criguard/shim/internal/breaker
            - github.com/criguard/criguard/shim/internal/describe
            - github.com/criguard/criguard/shim/internal/journal
            - github.com/criguard/criguard/shim/internal/leftovers
            - github.com/criguard/criguard/shim/internal/probes
            - github.com/criguard/criguard/shim/internal/pods
            - github.com/criguard/criguard/shim/internal/probestats
            - github.com/criguard/criguard/shim/internal/proxy
            - github.com/criguard/criguard/shim/internal/stops$
          deny:
            - {pkg: github.com/criguard/criguard/shim, desc: "a handler imports no other handler, nor admin"}
        product:
          list-mode: lax
          files: ["$all", "!${base-path}/test/**"]
          deny:
            - {pkg: github.com/criguard/criguard/test, desc: the product does not import its tests}
        daemon:
          list-mode: lax
          files: ["$all", "!${base-path}/shim/plugin/**", "!${base-path}/cmd/containerd-criguard/**"]
          deny:
            - {pkg: github.com/containerd/containerd/v2, desc: criguard does not link containerd's daemon}
            - {pkg: github.com/criguard/criguard/shim/plugin, desc: criguard does not link containerd's daemon}
  exclusions:
    generated: strict
    rules:
      - {linters: [forbidigo], path: ^(test|runtime/kill|cmd/criguard-runner)/}
      # Closing what was only read, or is being thrown away, has nothing to report.
      - {linters: [errcheck], source: ^\s*defer .*Close\(}

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/criguard/criguard]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
