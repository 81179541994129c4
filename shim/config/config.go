// Package config reads criguard's configuration file. It is not part of the
// public API; the file's keys are.
package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"sort"
	"strings"

	"go.yaml.in/yaml/v3"
)

// SystemFile is the file that the systemd unit reads.
const SystemFile = "/etc/criguard/config.yaml"

// maxSize is the size of the largest file, in bytes.
const maxSize = 1 << 20

// Config is the content of a file.
type Config struct {
	Exec     Policy
	Stats    Stats
	Eviction Eviction
	Health   Health
	Circuit  Circuit
}

// Default returns the content of an empty file.
func Default() Config {
	return Config{Stats: Stats{Budget: DefaultBudget}, Eviction: DefaultEviction(), Circuit: Circuit{MaxHold: DefaultMaxHold}}
}

// Load reads the file at path. It refuses a pipe or a device, which could
// block for ever.
func Load(path string) (Config, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return Config{}, fmt.Errorf("%s: not a regular file", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return Config{}, err
	}
	defer file.Close()
	return Read(path, file)
}

// Read reads a configuration that is known as name. The error has a line
// "name:line: cause" for each mistake.
func Read(name string, r io.Reader) (Config, error) {
	data, err := io.ReadAll(io.LimitReader(r, maxSize+1))
	if err != nil {
		return Config{}, err
	}
	if len(data) > maxSize {
		return Config{}, fmt.Errorf("%s: the file is over 1 MiB", name)
	}
	// This is the one escape of JSON that the library lacks.
	if json.Valid(bytes.TrimPrefix(data, []byte("\ufeff"))) {
		data = []byte(strings.NewReplacer(`\\`, `\\`, `\/`, `/`).Replace(string(data)))
	}

	var (
		config = Default()
		d      = &document{name: name}
		found  bool
	)
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var root yaml.Node
		if err := decoder.Decode(&root); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return Config{}, syntaxError(name, data, err)
		}
		switch {
		case len(root.Content) == 0 || isNull(root.Content[0]):
		case found:
			d.refuse(root.Content[0], "a second document; remove the --- before it")
		default:
			config, found = d.config(root.Content[0]), true
		}
	}
	if len(d.mistakes) > 0 {
		return Config{}, errors.Join(d.mistakes...)
	}
	return config, nil
}

// FromTree is Read for a document that has been parsed, or was never YAML.
func FromTree(name string, root *yaml.Node) (Config, error) {
	d := &document{name: name}
	if config := d.config(root); len(d.mistakes) == 0 {
		return config, nil
	}
	return Config{}, errors.Join(d.mistakes...)
}

// The library names the line where the enclosing block begins, or none.
var libraryPrefix = regexp.MustCompile(`^yaml: (line \d+: )?`)

func syntaxError(name string, data []byte, err error) error {
	lines := bytes.SplitAfter(data, []byte("\n"))
	i, cause := firstLineWith(lines, err), libraryPrefix.ReplaceAllString(err.Error(), "")
	if bytes.HasPrefix(bytes.TrimLeft(lines[i], " "), []byte("\t")) {
		cause += "; YAML is indented with spaces, not tabs"
	}
	return fmt.Errorf("%s:%d: %s", name, i+1, cause)
}

// firstLineWith returns the index of the line that brings err about.
func firstLineWith(lines [][]byte, err error) int {
	return sort.Search(len(lines)-1, func(i int) bool {
		got := yaml.Unmarshal(bytes.Join(lines[:i+1], nil), new(yaml.Node))
		return got != nil && got.Error() == err.Error()
	})
}
