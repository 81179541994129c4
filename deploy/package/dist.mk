# make dist: static binaries, packages and their checksums.
#
#   VERSION  a semantic version (default: the commit's tag, else 0.0.0 with its time and hash)
#   ARCHES   some of amd64 and arm64
#   FORMATS  some of deb and rpm
#   DIST     the directory to fill

NFPM_VERSION := v2.48.0
NFPM := $(call stamp,nfpm-$(NFPM_VERSION))

VERSION = $(shell git describe --tags --exact-match --match 'v[0-9]*' 2>/dev/null || \
	TZ=UTC git log -1 --date=format-local:%Y%m%d%H%M%S --format=0.0.0-%cd.g%h 2>/dev/null || echo 0.0.0-unknown)
ARCHES := amd64 arm64
FORMATS := deb rpm
DIST := dist

$(NFPM):
	@echo "==> Building nfpm $(NFPM_VERSION) (once)"
	@$(INSTALL) github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)
	$(finish)

.PHONY: dist
dist: $(NFPM)
	@set -e; umask 022; \
	export VERSION='$(VERSION:v%=%)' SHARE=$$(mktemp -d); trap 'rm -rf "$$SHARE"' EXIT; \
	[[ $$VERSION =~ ^[0-9]+\.[0-9]+\.[0-9]+([-+][0-9A-Za-z.+-]+)?$$ ]] || \
		{ echo "VERSION=$$VERSION: want a semantic version, such as 1.2.3" >&2; exit 1; }; \
	cp -r LICENSE docs $(wildcard deploy/monitoring) "$$SHARE"; chmod -R u=rwX,go=rX "$$SHARE"; \
	mkdir -p '$(DIST)'; rm -f '$(DIST)'/{criguard-linux-*,criguard*.deb,criguard*.rpm,SHA256SUMS}; \
	for ARCH in $(ARCHES); do \
		echo "==> Building criguard $$VERSION for $$ARCH"; \
		export ARCH BINARY='$(DIST)'/criguard-linux-$$ARCH; \
		CGO_ENABLED=0 GOOS=linux GOARCH=$$ARCH go build -trimpath -ldflags "-s -w -X main.release=v$$VERSION" -o "$$BINARY" ./cmd/criguard; \
		for format in $(FORMATS); do \
			$(TOOLS)/bin/nfpm package --config deploy/package/nfpm.yaml --packager $$format --target '$(DIST)'; \
		done; \
	done; \
	cd '$(DIST)'; sha256sum criguard[-_]* >SHA256SUMS
