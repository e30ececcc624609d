# Makes the release files in dist/ and publishes nothing. See docs/building.md.
version: 2
project_name: caddy-budget

builds:
  - &build
    id: amd64
    goos: [linux]
    goarch: [amd64]
    skip: '{{ ne (envOrDefault "ONLY_ARCH" "amd64") "amd64" }}'
    main: ./cmd/caddy
    binary: caddy
    mod_timestamp: "{{ .CommitTimestamp }}"
    # These are xcaddy's settings, so the two builds share Go's cache.
    env: [CGO_ENABLED=0]
    flags: [-trimpath]
    ldflags: [-w -s]
    tags: [nobadger, nomysql, nopgx]
  - <<: *build
    id: arm64
    goarch: [arm64]
    skip: '{{ ne (envOrDefault "ONLY_ARCH" "arm64") "arm64" }}'

# Files get a fixed owner, mode and time, so that one commit always gives the same bytes.
archives:
  - name_template: &name "{{ .ProjectName }}_v{{ .Version }}_{{ .Os }}_{{ .Arch }}"
    wrap_in_directory: true
    builds_info: {owner: root, group: root, mode: 0755}
    files:
      - src: "{Caddyfile.example,CHANGELOG.md,LICENSE,README.md}"
        info: &document {owner: root, group: root, mode: 0644, mtime: "{{ .CommitDate }}"}
      - {src: deploy, info: *document}
      - {src: docs, info: *document}

nfpms:
  # The package is a later version of "caddy". Under another name it would leave
  # that package removed but not purged, and purging it deletes /var/lib/caddy,
  # with the certificates and the ledger. The epoch keeps apt from replacing it.
  - package_name: caddy
    epoch: "1"
    provides: [caddy-budget, httpd]
    file_name_template: *name
    formats: [deb]
    section: httpd
    maintainer: The caddy-budget maintainers
    license: Apache-2.0
    description: |-
      Caddy web server with spending budgets (caddy-budget)
      Caddy with its standard modules and the budget module, which limits what
      callers can spend at an API that costs money on every call.
    dependencies: [ca-certificates, init-system-helpers, passwd, tzdata]
    mtime: "{{ .CommitDate }}"
    contents:
      - {type: dir, dst: /etc/caddy, file_info: {mode: 0755}}
      - {src: deploy/deb/adopt-data, dst: /usr/lib/caddy/adopt-data, file_info: {mode: 0755}}
      - {src: deploy/deb/*.service, dst: /lib/systemd/system/, file_info: &plain {mode: 0644}}
      - {src: deploy/Caddyfile.default, dst: /usr/lib/caddy/Caddyfile.default, file_info: *plain}
      - {src: deploy/deb/index.html, dst: /usr/share/caddy/index.html, file_info: *plain}
      - {src: LICENSE, dst: /usr/share/doc/caddy/copyright, file_info: *plain}
      - {src: "{Caddyfile.example,CHANGELOG.md,README.md}", dst: /usr/share/doc/caddy/, file_info: *plain}
      - {src: docs/*, dst: /usr/share/doc/caddy/docs/, file_info: *plain}
    scripts:
      postinstall: deploy/deb/postinst
      preremove: deploy/deb/prerm
      postremove: deploy/deb/postrm

checksum:
  name_template: SHA256SUMS

changelog:
  disable: true

release:
  disable: true
