package containerd

import (
	"context"
	"errors"
	"io"
	"os"
	osexec "os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/criguard/criguard/runtime/process"
)

// An app that a probe has started may log to the exec's output for good. The shim
// copies that to a FIFO, so the app blocks once nobody reads the FIFO, and gets
// SIGPIPE if the exec is deleted. While there is such output, a second process
// therefore stands by. If criguard goes, that one discards the output until it
// ends or another criguard takes it over.

const (
	drainerName = "criguard-drain"
	// drainInterval is the time between two of the drainer's passes.
	drainInterval = 50 * time.Millisecond
	// drainWait is how long a pass stays with one FIFO. A criguard cannot take the exec over meanwhile.
	drainWait = 2 * time.Millisecond
	// drainerLinger is how long the drainer stays with nothing to do. A criguard that dies frees its locks one by one.
	drainerLinger = time.Second
	// drainerDelay is how long output must stay open after its call for the drainer to be started.
	drainerDelay = 500 * time.Millisecond
)

// drainer keeps that process running for as long as it is needed.
type drainer struct {
	dir string

	mu    sync.Mutex
	users int
	// lifeline is the process's standard input. The process begins its work when that ends.
	lifeline io.Closer
}

// keep returns the function that says that the drainer is no longer needed.
func (d *drainer) keep() (drop func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.users++
	if d.lifeline == nil {
		d.start()
	}
	return sync.OnceFunc(func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.users--
		if d.users == 0 && d.lifeline != nil {
			_ = d.lifeline.Close()
			d.lifeline = nil
		}
	})
}

// start leaves a failure for the next keep to try again. Nothing is lost while criguard runs.
func (d *drainer) start() {
	cmd := osexec.CommandContext(context.Background(), "/proc/self/exe")
	cmd.Args = []string{drainerName, d.dir}
	cmd.Dir = "/"
	cmd.Env = []string{"GOMAXPROCS=1"}
	// A signal to criguard's process group is not meant for it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	input, err := cmd.StdinPipe()
	if err != nil || cmd.Start() != nil {
		return
	}
	d.lifeline = input
	go func() { _ = cmd.Wait() }()
}

// The drainer is a copy of whichever program links this package.
func init() {
	if len(os.Args) != 2 || os.Args[0] != drainerName {
		return
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
	for needed := time.Now(); time.Since(needed) < drainerLinger; time.Sleep(drainInterval) {
		if drainOrphans(os.Args[1]) {
			needed = time.Now()
		}
	}
	os.Exit(0)
}

// drainOrphans reads some output of each exec that no criguard has, and reports whether any of it is still open.
func drainOrphans(dir string) (open bool) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if s, ok := parseState(entry.Name()); !ok || s.Leader == 0 && s.mayBeUnlocked() {
			continue
		}
		f, err := openFIFOs(filepath.Join(dir, entry.Name()))
		if err != nil {
			continue
		}
		if f.discard() {
			open = true
		}
		f.close()
	}
	return open
}

// discard reads what output there is, up to one pass's share, and reports whether more may come.
func (f *fifos) discard() (open bool) {
	closeAll(f.writers)
	share := int64(process.DiscardRate * drainInterval.Seconds())
	for _, reader := range f.readers {
		_ = reader.SetReadDeadline(time.Now().Add(drainWait)) // a FIFO takes deadlines
		if _, err := io.CopyN(io.Discard, reader, share); !errors.Is(err, io.EOF) {
			open = true
		}
	}
	return open
}
