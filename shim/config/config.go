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
	"strings"

	"go.yaml.in/yaml/v3"
)

// SystemFile is the file that the systemd unit reads.
const SystemFile = "/etc/criguard/config.yaml"

const (
	// maxSize is the size of the largest file, in bytes.
	maxSize = 1 << 20
	// maxCost bounds the work of decoding. A file of maxSize stays below it, unless
	// aliases multiply it or one mapping has hundreds of keys.
	maxCost = 16 * maxSize
	// maxDepth ends an alias that includes itself.
	maxDepth = 100
)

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

// Load reads the file at path, with the default mode that lies beside it.
func Load(path string) (Config, error) {
	data, err := readFile(path)
	if err != nil {
		return Config{}, err
	}
	c, err := Read(path, bytes.NewReader(data))
	if err != nil {
		return Config{}, err
	}
	mode, err := LoadDefaultMode(path)
	if mode != "" {
		c.Exec = c.Exec.WithDefaultMode(mode, DefaultModeFile(path)+" (chosen at install)")
	}
	return c, err
}

// readFile refuses a pipe or a device, which could block for ever.
func readFile(path string) ([]byte, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s: not a regular file", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, maxSize+1))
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
	return (&document{name: name}).decode(data)
}

// FromMap is Read for keys that were never YAML, and so have no lines.
func FromMap(name string, keys map[string]any) (Config, error) {
	data, err := yaml.Marshal(keys)
	if err != nil {
		return Config{}, fmt.Errorf("%s: %w", name, err)
	}
	return (&document{name: name, generated: true}).decode(data)
}

// decode parses each YAML document twice: the library is strict only about text,
// and the cost of that can be told only from a tree.
func (d *document) decode(data []byte) (Config, error) {
	trees, strict := yaml.NewDecoder(bytes.NewReader(data)), yaml.NewDecoder(bytes.NewReader(data))
	strict.KnownFields(true)
	config, found := Default(), false
	for len(d.mistakes) == 0 {
		var tree yaml.Node
		err := trees.Decode(&tree)
		switch budget := maxCost; {
		case errors.Is(err, io.EOF):
			return config, nil
		case !d.decoded(err):
		case len(tree.Content) == 0 || tree.Content[0].ShortTag() == "!!null":
			d.decoded(strict.Decode(&tree))
		case found:
			d.refuse(tree.Content[0].Line, "a second document; remove the --- before it")
		case !affordable(&tree, maxDepth, &budget):
			d.refuse(0, "the file is too complex: its aliases nest too deeply or include themselves, or a mapping has hundreds of keys")
		default:
			keys := newFileKeys()
			whole := d.decoded(strict.Decode(keys))
			config, found = d.config(keys, whole), true
		}
	}
	return Config{}, errors.Join(d.mistakes...)
}

// affordable takes the cost of decoding n from budget, and reports whether that
// suffices. The library's own check of aliases counts neither the length of a
// value, nor that it compares each key of a mapping with every other.
func affordable(n *yaml.Node, depth int, budget *int) bool {
	const nodeCost = 8
	if n.Kind == yaml.AliasNode {
		n = n.Alias
	}
	*budget -= nodeCost + len(n.Value)
	for i, child := range n.Content {
		if n.Kind == yaml.MappingNode && i%2 == 0 {
			*budget -= (nodeCost + len(child.Value)) * i / 2
		}
		if depth == 0 || !affordable(child, depth-1, budget) {
			return false
		}
	}
	return *budget >= 0
}
