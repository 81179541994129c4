package config

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/agnivade/levenshtein"
	"go.yaml.in/yaml/v3"
)

const (
	maxMistakes = 20
	// maxVisits is more nodes than a file can hold, but aliases can multiply them.
	maxVisits = 1 << 20
	// maxMergeDepth ends a merge that includes itself.
	maxMergeDepth = 16
	maxQuoted     = 64
)

// document walks a YAML tree, and collects its mistakes with their lines.
type document struct {
	name     string
	mistakes []error
	visits   int
}

// field is an entry of a mapping.
type field struct {
	name       string
	key, value *yaml.Node
}

func (d *document) refuse(n *yaml.Node, cause string) {
	if len(d.mistakes) < maxMistakes {
		d.mistakes = append(d.mistakes, fmt.Errorf("%s: %s", d.place(n), cause))
	}
}

// place leaves out the line of a node that has none.
func (d *document) place(n *yaml.Node) string {
	if n.Line == 0 {
		return d.name
	}
	return fmt.Sprintf("%s:%d", d.name, n.Line)
}

// children returns a node's content with aliases followed.
func (d *document) children(n *yaml.Node) []*yaml.Node {
	if d.visits > maxVisits {
		return nil
	}
	if d.visits += len(n.Content); d.visits > maxVisits {
		d.refuse(n, "aliases make the file too large")
		return nil
	}
	children := slices.Clone(n.Content)
	for i, child := range children {
		if child.Kind == yaml.AliasNode {
			children[i] = child.Alias
		}
	}
	return children
}

// fields returns the entries of a mapping whose keys must be among known.
func (d *document) fields(n *yaml.Node, what string, known ...string) []field {
	return slices.DeleteFunc(d.pairs(n, what), func(f field) bool {
		if slices.Contains(known, f.name) {
			return false
		}
		d.refuse(f.key, fmt.Sprintf("unknown key %s in %s; the nearest is %q, of %s",
			quote(f.name), what, nearest(f.name, known), strings.Join(known, ", ")))
		return true
	})
}

// pairs returns the entries of a mapping, those of "<<" included. Null is an
// empty one, as when all of a section is commented out.
func (d *document) pairs(n *yaml.Node, what string) []field {
	return d.merged(n, what, maxMergeDepth)
}

func (d *document) merged(n *yaml.Node, what string, depth int) []field {
	switch {
	case isNull(n):
		return nil
	case n.Kind != yaml.MappingNode:
		d.refuse(n, what+` must consist of "key: value" entries`)
		return nil
	case depth == 0:
		d.refuse(n, `"<<" is nested too deeply, or includes itself`)
		return nil
	}
	var (
		all, inherited []field
		lines          = map[string]int{}
	)
	for pair := range slices.Chunk(d.children(n), 2) {
		f := field{name: pair[0].Value, key: pair[0], value: pair[1]}
		if line, repeated := lines[f.name]; repeated {
			d.refuse(f.key, fmt.Sprintf("%s is already set on line %d", quote(f.name), line))
			continue
		}
		lines[f.name] = f.key.Line
		switch {
		case f.key.ShortTag() != "!!merge":
			all = append(all, f)
		case f.value.Kind == yaml.SequenceNode:
			for _, source := range d.children(f.value) {
				inherited = append(inherited, d.merged(source, what, depth-1)...)
			}
		default:
			inherited = d.merged(f.value, what, depth-1)
		}
	}
	for _, f := range inherited {
		if _, set := lines[f.name]; !set {
			all, lines[f.name] = append(all, f), f.key.Line
		}
	}
	return all
}

// items returns the items of a list. Null is an empty one.
func (d *document) items(n *yaml.Node, what string) []*yaml.Node {
	if !isNull(n) && n.Kind != yaml.SequenceNode {
		d.refuse(n, what+` must be a list: begin each item with "- "`)
		return nil
	}
	return d.children(n)
}

// text returns a scalar as it was written, so that "off" and "1.10" stay what they are.
func (d *document) text(n *yaml.Node, what string) (string, bool) {
	switch {
	case isNull(n):
		d.refuse(n, what+" has no value")
	case n.Kind != yaml.ScalarNode:
		d.refuse(n, what+" must be a single value")
	default:
		return n.Value, true
	}
	return "", false
}

func isNull(n *yaml.Node) bool {
	return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null"
}

func nearest(name string, known []string) string {
	name = strings.ToLower(name[:min(len(name), maxQuoted)])
	distance := func(k string) int { return levenshtein.ComputeDistance(name, strings.ToLower(k)) }
	return slices.MinFunc(known, func(a, b string) int { return distance(a) - distance(b) })
}

func quote(s string) string {
	if len(s) > maxQuoted {
		s = s[:maxQuoted] + "..."
	}
	return strconv.Quote(s)
}
