package proxy

import (
	"fmt"

	"google.golang.org/grpc/mem"
)

// frame is one gRPC message, undecoded. Sending it hands its buffers to gRPC.
type frame struct {
	data mem.BufferSlice
}

func newFrame(pieces ...[]byte) *frame {
	f := &frame{data: make(mem.BufferSlice, len(pieces))}
	for i, piece := range pieces {
		f.data[i] = mem.SliceBuffer(piece)
	}
	return f
}

// take returns a copy of the message and frees the frame.
func (f *frame) take() []byte {
	defer f.free()
	return f.data.Materialize()
}

func (f *frame) free() {
	f.data.Free()
	f.data = nil
}

// rawCodec moves frames without copying or parsing them.
type rawCodec struct{}

// Name is empty so that calls go out as "application/grpc" with no subtype.
// CRI-O takes any other content type for HTTP/1.
func (rawCodec) Name() string { return "" }

func (rawCodec) Marshal(v any) (mem.BufferSlice, error) {
	f, ok := v.(*frame)
	if !ok {
		return nil, fmt.Errorf("cannot forward a %T", v)
	}
	data := f.data
	f.data = nil
	return data, nil
}

func (rawCodec) Unmarshal(data mem.BufferSlice, v any) error {
	f, ok := v.(*frame)
	if !ok {
		return fmt.Errorf("cannot receive into a %T", v)
	}
	data.Ref()
	f.data = data
	return nil
}
