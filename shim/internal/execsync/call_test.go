package execsync

import (
	"bytes"
	"testing"

	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func FuzzWithTimeout(f *testing.F) {
	// A container, a command, a timeout and an unknown field 99.
	f.Add([]byte("\x0a\x01c\x12\x02sh\x18\x01\x9a\x06\x03new"), int64(6))
	f.Fuzz(func(t *testing.T, raw []byte, seconds int64) {
		var want, got runtimeapi.ExecSyncRequest
		if seconds <= 0 || proto.Unmarshal(raw, &want) != nil {
			return
		}
		want.Timeout = seconds
		changed := withTimeout(raw, seconds)
		if err := proto.Unmarshal(changed, &got); err != nil || !proto.Equal(&got, &want) || !bytes.HasPrefix(changed, raw) {
			t.Errorf("got %v, %v", &got, err)
		}
	})
}
