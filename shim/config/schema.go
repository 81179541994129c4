package config

import (
	"fmt"
	"regexp"

	"go.yaml.in/yaml/v3"
)

func (d *document) config(n *yaml.Node) Config {
	c := Default()
	for _, f := range d.fields(n, "the file", "exec", "rules", "stats", "eviction", "health", "shortCircuit") {
		switch f.name {
		case "health":
			c.Health = d.health(f.value)
		case "shortCircuit":
			d.circuit(f.value, &c.Circuit)
		case "eviction":
			c.Eviction = d.eviction(f.value)
		case "stats":
			for _, f := range d.fields(f.value, "stats", "budget") {
				d.set(f, func(value string) (err error) {
					c.Stats, err = ParseBudget(value)
					return err
				})
			}
		case "exec":
			c.Exec.Defaults = d.overrides(f.value, "")
		case "rules":
			for i, item := range d.items(f.value, "rules") {
				c.Exec.Rules = append(c.Exec.Rules, d.rule(item, i+1))
			}
		}
	}
	return c
}

func (d *document) eviction(n *yaml.Node) Eviction {
	e := DefaultEviction()
	for _, f := range d.fields(n, "eviction", "mode", "patience", "exempt") {
		switch f.name {
		case "mode":
			d.set(f, func(value string) (err error) {
				e.Mode, err = ParseMode(value)
				return err
			})
		case "patience":
			d.set(f, func(value string) (err error) {
				e.Patience, err = ParsePatience(value)
				return err
			})
		case "exempt":
			// A list that is commented out must not take the default with it.
			if isNull(f.value) {
				d.refuse(f.key, "exempt has no value; [] exempts no pod")
			}
			e.Exempt = nil
			for _, item := range d.items(f.value, "exempt") {
				before := len(d.mistakes)
				s := d.selector(item, "exempt", "namespace", "podLabels")
				if len(d.mistakes) == before && len(s.Namespaces)+len(s.PodLabels) == 0 {
					d.refuse(item, "an item of exempt needs a namespace or podLabels")
				}
				e.Exempt = append(e.Exempt, s)
			}
		}
	}
	return e
}

func (d *document) health(n *yaml.Node) Health {
	var h Health
	before, last := len(d.mistakes), n
	for _, f := range d.fields(n, "health", "leaseDuration", "renewInterval") {
		setting := &h.LeaseDuration
		if f.name == "renewInterval" {
			setting, last = &h.RenewInterval, f.key
		}
		d.set(f, func(value string) (err error) {
			*setting, err = ParsePeriod(value)
			return err
		})
	}
	if len(d.mistakes) == before && h.LeaseDuration > 0 {
		if _, err := h.Terms(0, 0); err != nil {
			d.refuse(last, err.Error())
		}
	}
	return h
}

func (d *document) circuit(n *yaml.Node, c *Circuit) {
	for _, f := range d.fields(n, "shortCircuit", "maxUnhealthy", "maxHold", "failedStartupTimeout") {
		d.set(f, func(value string) (err error) {
			switch f.name {
			case "maxUnhealthy":
				c.MaxUnhealthy, err = ParseQuota(value)
			case "maxHold":
				c.MaxHold, err = ParsePeriod(value)
			case "failedStartupTimeout":
				c.FailedStartupTimeout, err = ParseCeiling(value)
			}
			return err
		})
	}
}

// overrides reads an exec section. within is added to the origin of each.
func (d *document) overrides(n *yaml.Node, within string) []Override {
	var all []Override
	for _, f := range d.fields(n, "exec", Keys()...) {
		d.set(f, func(value string) error {
			o, err := Set(f.name, value, d.place(f.key)+within)
			all = append(all, o)
			return err
		})
	}
	return all
}

// set hands a field's value to parse, and refuses what that does.
func (d *document) set(f field, parse func(value string) error) {
	if value, ok := d.text(f.value, f.name); ok {
		if err := parse(value); err != nil {
			d.refuse(f.key, fmt.Sprintf("%s %s: %v", f.name, quote(value), err))
		}
	}
}

func (d *document) rule(n *yaml.Node, number int) Rule {
	var r Rule
	before, hasExec := len(d.mistakes), false
	for _, f := range d.fields(n, "a rule", "match", "exec") {
		switch f.name {
		case "match":
			r.Match = d.selector(f.value, "match", "namespace", "podLabels", "container")
		case "exec":
			r.Overrides, hasExec = d.overrides(f.value, fmt.Sprintf(" (rule %d)", number)), true
		}
	}
	switch m := r.Match; {
	case len(d.mistakes) > before:
	case !hasExec:
		d.refuse(n, "a rule needs an exec with its settings")
	case len(m.Namespaces)+len(m.Containers)+len(m.PodLabels) == 0:
		d.refuse(n, "a rule needs a match with a namespace, podLabels or container; settings for every container go under exec")
	}
	return r
}

func (d *document) selector(n *yaml.Node, what string, parts ...string) Selector {
	var s Selector
	for _, f := range d.fields(n, what, parts...) {
		switch f.name {
		case "namespace":
			s.Namespaces = d.names(f)
		case "container":
			s.Containers = d.names(f)
		case "podLabels":
			s.PodLabels = map[string]string{}
			for _, label := range d.pairs(f.value, f.name) {
				d.exact(label.key, "label", labelKey)
				s.PodLabels[label.name], _ = d.exact(label.value, "label "+quote(label.name), labelValue)
			}
			if len(s.PodLabels) == 0 && (isNull(f.value) || f.value.Kind == yaml.MappingNode) {
				d.refuse(f.key, "podLabels has no label")
			}
		}
	}
	return s
}

// names reads one name or a list of them. None at all would match everything.
func (d *document) names(f field) []string {
	items := []*yaml.Node{f.value}
	if f.value.Kind == yaml.SequenceNode {
		if items = d.items(f.value, f.name); len(items) == 0 {
			d.refuse(f.key, f.name+" is an empty list")
		}
	}
	var names []string
	for _, item := range items {
		if name, ok := d.exact(item, f.name, plainName); ok {
			names = append(names, name)
		}
	}
	return names
}

// These admit whatever Kubernetes does.
var (
	plainName  = regexp.MustCompile(`^[\w.-]+$`)
	labelKey   = regexp.MustCompile(`^[\w./-]+$`)
	labelValue = regexp.MustCompile(`^[\w.-]*$`)
)

// exact refuses what was meant as a pattern, a path or a list, and would match nothing.
func (d *document) exact(n *yaml.Node, what string, form *regexp.Regexp) (string, bool) {
	value, ok := d.text(n, what)
	if ok && !form.MatchString(value) {
		d.refuse(n, fmt.Sprintf("%s %s: want an exact name, of letters, digits, dots, dashes and underscores", what, quote(value)))
		return "", false
	}
	return value, ok
}
