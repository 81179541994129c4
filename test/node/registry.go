package node

import (
	"bytes"
	"context"
	_ "crypto/sha256" // for digest
	"encoding/json"
	"net"
	"net/http"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	oci "github.com/opencontainers/image-spec/specs-go/v1"
)

const (
	// Registry is on the node's own loopback. It has an image of every name,
	// all with the same files.
	Registry = "localhost:5000"
	// Image has a shell and the usual small programs.
	Image = Registry + "/shell:1"

	pauseImage = Registry + "/pause:1"
	// forever is an argument for sleep.
	forever = "2147483647"
)

var registryPath = regexp.MustCompile(`^/v2/(.+)/(manifests|blobs)/([^/]+)$`)

type registry struct {
	layer oci.Descriptor

	mu    sync.Mutex
	blobs map[digest.Digest][]byte
}

func serveRegistry() (*http.Server, error) {
	ctx := context.Background()
	layer, err := buildLayer(ctx)
	if err != nil {
		return nil, err
	}
	r := &registry{blobs: map[digest.Digest][]byte{}}
	r.layer = r.store(oci.MediaTypeImageLayer, layer)
	_, port, _ := strings.Cut(Registry, ":")
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort("127.0.0.1", port))
	if err != nil {
		return nil, err
	}
	server := &http.Server{Handler: r, ReadHeaderTimeout: time.Minute}
	go func() { _ = server.Serve(listener) }()
	return server, nil
}

func (r *registry) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	if req.URL.Path == "/v2/" {
		return
	}
	match := registryPath.FindStringSubmatch(req.URL.Path)
	if match == nil {
		http.NotFound(w, req)
		return
	}
	name, kind, id := match[1], match[2], digest.Digest(match[3])
	if kind == "manifests" {
		w.Header().Set("Content-Type", oci.MediaTypeImageManifest)
		if id.Validate() != nil {
			id = r.manifest(name + ":" + match[3])
		}
	}
	r.mu.Lock()
	blob, ok := r.blobs[id]
	r.mu.Unlock()
	if !ok {
		http.NotFound(w, req)
		return
	}
	w.Header().Set("Docker-Content-Digest", id.String())
	http.ServeContent(w, req, "", time.Time{}, bytes.NewReader(blob))
}

// manifest puts the reference in a label, so that each is an image of its own.
func (r *registry) manifest(reference string) digest.Digest {
	// It stands in for pause and for servers. Not sleep, which critest would
	// take for a leaked process.
	image := oci.ImageConfig{Env: []string{"PATH=/bin"}, Cmd: []string{"tail", "-f", "/dev/null"}, Labels: map[string]string{"reference": reference}}
	if Registry+"/"+reference == pauseImage {
		// As PID 1 it ignores SIGTERM, and CRI-O would wait for it until its caller gives up.
		image.StopSignal = "SIGKILL"
	}
	// Neither type can fail to encode.
	config, _ := json.Marshal(oci.Image{
		Platform: oci.Platform{OS: "linux", Architecture: runtime.GOARCH},
		Config:   image,
		RootFS:   oci.RootFS{Type: "layers", DiffIDs: []digest.Digest{r.layer.Digest}},
	})
	manifest, _ := json.Marshal(oci.Manifest{
		Versioned: specs.Versioned{SchemaVersion: 2},
		MediaType: oci.MediaTypeImageManifest,
		Config:    r.store(oci.MediaTypeImageConfig, config),
		Layers:    []oci.Descriptor{r.layer},
	})
	return r.store(oci.MediaTypeImageManifest, manifest).Digest
}

func (r *registry) store(mediaType string, blob []byte) oci.Descriptor {
	d := oci.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(blob), Size: int64(len(blob))}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.blobs[d.Digest] = blob
	return d
}
