// Package wire is the protocol between criguard and the resident runner, over
// the runner's standard input and output. The runner links it, so it imports little.
package wire

import (
	"bytes"
	"encoding/binary"
	"strings"
	"syscall"
	"time"
)

const (
	// Path is where a container has the program while its runner starts. /dev is
	// writable and the container's own, whatever its image and its root are like.
	Path = "/dev/criguard"
	// Name is the runner's name and whole command line. It has no word that a probe may look for among the processes.
	Name = "criguard"
	// Backstop is how long after a command's deadline a runner kills it, if criguard has gone.
	// Until then the next criguard can, and that also sees to the command's children.
	Backstop = time.Second

	// InputMark is a flag with which the runner opens /dev/null for its commands. It has no
	// effect, and tells that file from the one that a shell opens for a background job.
	InputMark = syscall.O_NOFOLLOW

	// HeaderSize is that of a frame's first part.
	HeaderSize = 7
	// MaxPayload is the most bytes that may follow it.
	MaxPayload = 32 << 10
)

// Kind is what a frame says.
type Kind byte

// criguard sends these.
const (
	// Ping asks for a Pong. It shows that the runner is awake while the command can still go elsewhere.
	Ping Kind = iota + 1
	// Run has a [Command].
	Run
	// Kill asks for SIGKILL to the command's main process.
	Kill
	// Discard says that nobody waits for the command's output any more.
	Discard
)

// The runner sends these. It answers a Run with Declined or Unfit, or else with
// Started, any output, Exited and End. Output may follow Exited.
const (
	Pong Kind = iota + 16
	// Declined means that the command has not run, and will not.
	Declined
	// Unfit is Declined for a reason that holds for all commands.
	Unfit
	// Started has the command's pid in the container.
	Started
	Stdout
	Stderr
	// Exited has its exit status, as a shell would give it.
	Exited
	// End means that nothing holds its output open any more.
	End
)

// Header begins a frame. ID is that of a command, which criguard chooses.
type Header struct {
	Kind Kind
	ID   uint32
	Size int
}

// Append adds the header to b.
func (h Header) Append(b []byte) []byte {
	return binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint32(append(b, byte(h.Kind)), h.ID), uint16(h.Size))
}

// ParseHeader reads the first HeaderSize bytes of b.
func ParseHeader(b []byte) (h Header, ok bool) {
	h = Header{Kind: Kind(b[0]), ID: binary.BigEndian.Uint32(b[1:]), Size: int(binary.BigEndian.Uint16(b[5:]))}
	return h, h.Size <= MaxPayload
}

// AppendNumber adds a whole frame to b, with a number as its payload.
func AppendNumber(b []byte, kind Kind, id, number uint32) []byte {
	return binary.BigEndian.AppendUint32(Header{kind, id, 4}.Append(b), number)
}

// ParseNumber reads such a payload.
func ParseNumber(payload []byte) (number uint32, ok bool) {
	if len(payload) != 4 {
		return 0, false
	}
	return binary.BigEndian.Uint32(payload), true
}

// Command is the payload of Run.
type Command struct {
	// Tag is to be its soft RLIMIT_LOCKS.
	Tag uint64
	// Timeout is for the runner to enforce only once criguard has gone.
	Timeout time.Duration
	// Dir is its working directory.
	Dir  string
	Args []string
}

// Encode reports false if the command is empty or too long, or has a NUL.
func (c Command) Encode() (payload []byte, ok bool) {
	payload = binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, c.Tag), uint64(c.Timeout))
	fixed := len(payload)
	payload = append(append(payload, c.Dir...), 0)
	for _, arg := range c.Args {
		payload = append(append(payload, arg...), 0)
	}
	return payload, len(c.Args) > 0 && len(payload) <= MaxPayload && bytes.Count(payload[fixed:], []byte{0}) == 1+len(c.Args)
}

// ParseCommand undoes Encode.
func ParseCommand(payload []byte) (c Command, ok bool) {
	if len(payload) <= 16 || payload[len(payload)-1] != 0 {
		return c, false
	}
	c.Tag, c.Timeout = binary.BigEndian.Uint64(payload), time.Duration(binary.BigEndian.Uint64(payload[8:]))
	words := strings.Split(string(payload[16:len(payload)-1]), "\x00")
	c.Dir, c.Args = words[0], words[1:]
	return c, len(c.Args) > 0
}
