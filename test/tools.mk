# The programs that the tests, the demo and the linters run, at pinned versions.
# Each is built with Go into .tools/bin, outside this module's dependencies. Only
# containerd is the one that the plugin is built on, and shares its compiled packages.

CONTAINERD_VERSION := $(shell awk '$$1 == "github.com/containerd/containerd/v2" { print $$2 }' go.mod)
# Most managed clusters run this release, or one close to it.
CONTAINERD_2_2_VERSION := v2.2.10
RUNC_VERSION := v1.5.3
CRI_TOOLS_VERSION := v1.37.0
CNI_VERSION := v1.10.0
GOLANGCI_LINT_VERSION := v2.12.2
BUF_VERSION := v1.66.0

TOOLS := $(CURDIR)/.tools
# test/provision fills these. A program on the caller's own PATH comes first.
export PATH := $(PATH):$(TOOLS)/debian/usr/bin:$(TOOLS)/debian/bin:$(TOOLS)/conda/bin
OWN_RUNTIME := $(shell bash -c 'type -P containerd containerd-shim-runc-v2 runc >/dev/null && echo yes')
INSTALL := GOBIN=$(TOOLS)/bin CGO_ENABLED=0 go install

# A stamp is named for its version, so that a new pin is built.
stamp = $(TOOLS)/stamps/$(1)
finish = @mkdir -p $(@D) && touch $@

# kubelet and critest need seccomp. The demo and the other suites do without.
SECCOMP_ARCHIVE := $(wildcard $(TOOLS)/debian/usr/lib/*/libseccomp.a)
RUNC_TAGS := $(if $(SECCOMP_ARCHIVE),seccomp,$(shell pkg-config --exists libseccomp 2>/dev/null && echo seccomp))
RUNC_ENV := $(if $(SECCOMP_ARCHIVE),PKG_CONFIG=true CGO_CFLAGS='-O2 -I$(TOOLS)/debian/usr/include' CGO_LDFLAGS='$(SECCOMP_ARCHIVE)')
CONTAINERD := $(call stamp,containerd-$(CONTAINERD_VERSION))
RUNC := $(call stamp,runc-$(RUNC_VERSION)$(RUNC_TAGS))
NODE_TOOLS := $(CONTAINERD) $(RUNC) $(call stamp,crictl-$(CRI_TOOLS_VERSION)) $(call stamp,cni-$(CNI_VERSION))
CONTAINERD_2_2 := $(call stamp,containerd-$(CONTAINERD_2_2_VERSION))
CTR := $(call stamp,ctr-$(CONTAINERD_VERSION))
CRITEST := $(call stamp,critest-$(CRI_TOOLS_VERSION))

$(CONTAINERD):
	@echo "==> Building containerd $(CONTAINERD_VERSION) (once; about 2 minutes)"
	@$(INSTALL) github.com/containerd/containerd/v2/cmd/containerd
	@$(INSTALL) github.com/containerd/containerd/v2/cmd/containerd-shim-runc-v2@$(CONTAINERD_VERSION)
	$(finish)

$(CONTAINERD_2_2):
	@echo "==> Building containerd $(CONTAINERD_2_2_VERSION) (once; about 2 minutes)"
	@GOBIN=$(TOOLS)/bin/containerd-2.2 CGO_ENABLED=0 go install \
		$(foreach p,containerd containerd-shim-runc-v2,github.com/containerd/containerd/v2/cmd/$(p)@$(CONTAINERD_2_2_VERSION))
	$(finish)

$(CTR):
	@echo "==> Building ctr $(CONTAINERD_VERSION) (once)"
	@$(INSTALL) github.com/containerd/containerd/v2/cmd/ctr
	$(finish)

$(RUNC):
	@echo "==> Building runc $(RUNC_VERSION) (once)"
	@$(RUNC_ENV) GOBIN=$(TOOLS)/bin CGO_ENABLED=1 go install -tags "$(RUNC_TAGS)" github.com/opencontainers/runc@$(RUNC_VERSION)
	$(finish)

$(call stamp,crictl-$(CRI_TOOLS_VERSION)):
	@echo "==> Building crictl $(CRI_TOOLS_VERSION) (once; about 1 minute)"
	@$(INSTALL) sigs.k8s.io/cri-tools/cmd/crictl@$(CRI_TOOLS_VERSION)
	$(finish)

$(call stamp,cni-$(CNI_VERSION)):
	@echo "==> Building the CNI plugins $(CNI_VERSION) (once)"
	@$(INSTALL) $(foreach p,main/loopback main/bridge ipam/host-local,github.com/containernetworking/plugins/plugins/$(p)@$(CNI_VERSION))
	$(finish)

# critest is a test binary, which go install cannot build.
$(CRITEST):
	@echo "==> Building critest $(CRI_TOOLS_VERSION) (once)"
	@go mod download sigs.k8s.io/cri-tools@$(CRI_TOOLS_VERSION)
	@CGO_ENABLED=0 go test -C "$$(go env GOMODCACHE)/sigs.k8s.io/cri-tools@$(CRI_TOOLS_VERSION)" \
		-mod=readonly -vet=off -c -o $(TOOLS)/bin/critest ./cmd/critest
	$(finish)

$(TOOLS)/bin/golangci-lint:
	$(INSTALL) github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)

$(TOOLS)/bin/buf:
	$(INSTALL) github.com/bufbuild/buf/cmd/buf@$(BUF_VERSION)
