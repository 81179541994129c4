package config

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// none is how every setting that can be absent is turned off again.
const none = "none"

// StartAllowanceKey is the one key that a flag can set too.
const StartAllowanceKey = "startAllowance"

var errNoDuration = errors.New("want a duration such as 500ms, 30s or 2m, or none")

// key is one setting as text.
type key struct {
	name string
	// parse checks a value, and returns the function that sets it.
	parse func(text string) (func(*Settings), error)
	show  func(Settings) string
}

var keys = []key{
	choice("mode", func(s *Settings) *Mode { return &s.Mode }, Enforce, Audit, Off),
	newKey("minTimeout", func(s *Settings) *time.Duration { return &s.MinTimeout }, parseDuration, showDuration),
	newKey(StartAllowanceKey, func(s *Settings) **time.Duration { return &s.StartAllowance }, parseAllowance, showAllowance),
	newKey("hookTimeout", func(s *Settings) *time.Duration { return &s.HookTimeout }, ParseCeiling, showDuration),
	newKey("preStopTimeout", func(s *Settings) *time.Duration { return &s.PreStopTimeout }, ParseCeiling, showDuration),
	choice("report", func(s *Settings) *Report { return &s.Report }, AsError, AsExitCode),
	newKey("failAfterErrors", func(s *Settings) *int { return &s.FailAfterErrors }, parseCount, showCount),
	newKey("childGrace", func(s *Settings) *time.Duration { return &s.ChildGrace }, parseDuration, time.Duration.String),
	choice("kill", func(s *Settings) *Kill { return &s.Kill }, Clean, AtOnce),
	choice("daemons", func(s *Settings) *Daemons { return &s.Daemons }, SpareDaemons, KillDaemons),
	choice("runner", func(s *Settings) *Runner { return &s.Runner }, Runtime, Resident),
	choice("podAnnotations", func(s *Settings) *Annotations { return &s.Annotations }, IgnoreAnnotations, AllowAnnotations),
}

// Keys returns the names of the settings.
func Keys() []string {
	names := make([]string, len(keys))
	for i, k := range keys {
		names[i] = k.name
	}
	return names
}

func newKey[T any](name string, field func(*Settings) *T, parse func(string) (T, error), show func(T) string) key {
	return key{
		name: name,
		parse: func(text string) (func(*Settings), error) {
			value, err := parse(text)
			return func(s *Settings) { *field(s) = value }, err
		},
		show: func(s Settings) string { return show(*field(&s)) },
	}
}

func choice[T ~string](name string, field func(*Settings) *T, values ...T) key {
	return newKey(name, field, oneOf(values...), func(v T) string { return string(v) })
}

func oneOf[T ~string](values ...T) func(string) (T, error) {
	return func(text string) (T, error) {
		if slices.Contains(values, T(text)) {
			return T(text), nil
		}
		names := make([]string, len(values))
		for i, v := range values {
			names[i] = string(v)
		}
		last := len(names) - 1
		return "", fmt.Errorf("want %s or %s", strings.Join(names[:last], ", "), names[last])
	}
}

// parseRequired is parseDuration for a setting that cannot be none.
func parseRequired(text, want string) (time.Duration, error) {
	d, err := parseDuration(text)
	if text == none || errors.Is(err, errNoDuration) {
		return 0, errors.New(want)
	}
	return d, err
}

func parseDuration(text string) (time.Duration, error) {
	if text == none {
		return 0, nil
	}
	d, err := time.ParseDuration(text)
	switch {
	case err == nil && d >= 0 && d <= MaxDuration:
		return d, nil
	case err == nil:
		return 0, errors.New("want 0s to 24h")
	}
	if _, err := time.ParseDuration(text + "s"); err == nil && strings.Trim(text, "0123456789.") == "" {
		return 0, fmt.Errorf("a duration needs a unit, as in %ss", text)
	}
	return 0, errNoDuration
}

// ParseCeiling reads a duration or none. It refuses zero, which could mean "at once" as well as "never".
func ParseCeiling(text string) (time.Duration, error) {
	d, err := parseDuration(text)
	if err == nil && d == 0 && text != none {
		return 0, errors.New("want more than 0s, or none")
	}
	return d, err
}

func parseAllowance(text string) (*time.Duration, error) {
	d, err := parseDuration(text)
	if text == none {
		return nil, err
	}
	return &d, err
}

func parseCount(text string) (int, error) {
	if text == none {
		return 0, nil
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < 1 {
		return 0, errors.New("want a whole number from 1 up, or none")
	}
	return n, nil
}

func showDuration(d time.Duration) string {
	if d == 0 {
		return none
	}
	return d.String()
}

func showAllowance(d *time.Duration) string {
	if d == nil {
		return none
	}
	return d.String()
}

func showCount(n int) string {
	if n == 0 {
		return none
	}
	return strconv.Itoa(n)
}
