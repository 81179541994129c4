package proctree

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
