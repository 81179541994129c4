package proctree

import "slices"

type set[T comparable] map[T]struct{}

func (s set[T]) add(values ...T) {
	for _, v := range values {
		s[v] = struct{}{}
	}
}

func (s set[T]) has(v T) bool {
	_, ok := s[v]
	return ok
}

func (s set[T]) hasAny(values []T) bool {
	return slices.ContainsFunc(values, s.has)
}
