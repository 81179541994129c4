package node

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"regexp"
	"strings"
)

var (
	// basics come from busybox where the machine has one.
	basics = []string{"sh", "sleep", "cat", "env", "setsid", "true", "false", "echo", "grep", "touch", "rm", "head", "tail", "mkfifo"}
	// extras are added where the machine has them.
	extras = []string{"bash", "dash", "pgrep"}

	// ldd prints "name => path (address)", where the loader's name is the path that programs ask for.
	libraryPath = regexp.MustCompile(`(/\S+) (?:=>|\(0x)`)
)

// layer is a root file system under construction, as a tar archive.
type layer struct {
	archive bytes.Buffer
	writer  *tar.Writer
	has     map[string]bool
	err     error
}

// buildLayer makes a root file system from this machine's programs.
func buildLayer(ctx context.Context) ([]byte, error) {
	l := &layer{has: map[string]bool{".": true}}
	l.writer = tar.NewWriter(&l.archive)
	for _, dir := range []string{"root", "usr", "var", "home"} {
		l.add(&tar.Header{Name: dir, Typeflag: tar.TypeDir, Mode: 0o755}, nil)
	}
	l.add(&tar.Header{Name: "tmp", Typeflag: tar.TypeDir, Mode: 0o1777}, nil)
	l.add(&tar.Header{Name: "etc/passwd", Mode: 0o644}, []byte("root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n"))
	l.add(&tar.Header{Name: "etc/group", Mode: 0o644}, []byte("root:x:0:\nnogroup:x:65534:\n"))

	for _, name := range extras {
		if file, err := exec.LookPath(name); err == nil {
			l.addProgram(ctx, name, file)
		}
	}
	if busybox, err := exec.LookPath("busybox"); err == nil {
		l.addProgram(ctx, "busybox", busybox)
		applets, err := exec.CommandContext(ctx, busybox, "--list").Output()
		l.err = errors.Join(l.err, err)
		for applet := range strings.FieldsSeq(string(applets)) {
			l.add(&tar.Header{Name: "bin/" + applet, Typeflag: tar.TypeLink, Linkname: "bin/busybox", Mode: 0o755}, nil)
		}
	}
	for _, name := range basics {
		if l.has["bin/"+name] {
			continue
		}
		file, err := exec.LookPath(name)
		if err != nil {
			return nil, fmt.Errorf("make the image: %w; install it or busybox", err)
		}
		l.addProgram(ctx, name, file)
	}
	err := errors.Join(l.err, l.writer.Close())
	return l.archive.Bytes(), err
}

func (l *layer) addProgram(ctx context.Context, name, file string) {
	l.addFile("bin/"+name, file)
	// ldd fails on a static program, which needs nothing.
	libraries, _ := exec.CommandContext(ctx, "ldd", file).Output()
	for _, match := range libraryPath.FindAllStringSubmatch(string(libraries), -1) {
		l.addFile(strings.TrimPrefix(match[1], "/"), match[1])
	}
}

func (l *layer) addFile(name, file string) {
	data, err := os.ReadFile(file)
	l.err = errors.Join(l.err, err)
	l.add(&tar.Header{Name: name, Mode: 0o755}, data)
}

// add keeps the first entry of each name.
func (l *layer) add(header *tar.Header, data []byte) {
	if l.has[header.Name] {
		return
	}
	l.has[header.Name] = true
	l.add(&tar.Header{Name: path.Dir(header.Name), Typeflag: tar.TypeDir, Mode: 0o755}, nil)
	header.Size = int64(len(data))
	headerErr := l.writer.WriteHeader(header)
	_, dataErr := l.writer.Write(data)
	l.err = errors.Join(l.err, headerErr, dataErr)
}
