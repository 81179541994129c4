package probestats

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// bucketsPerDoubling makes each bucket 9% wide.
const bucketsPerDoubling = 8

// histogram holds the buckets that are in use, shortest first.
type histogram struct {
	buckets []bucket
	total   uint64
}

type bucket struct {
	index int
	count uint64
	// longest stands for all of the bucket's spans.
	longest time.Duration
	cutOff  bool
}

func (h *histogram) add(s Span) {
	index := int(bucketsPerDoubling * math.Log2(float64(max(s.Length, time.Millisecond))))
	i, found := slices.BinarySearchFunc(h.buckets, index, func(b bucket, index int) int { return cmp.Compare(b.index, index) })
	if !found {
		h.buckets = slices.Insert(h.buckets, i, bucket{index: index})
	}
	b := &h.buckets[i]
	b.count++
	b.longest = max(b.longest, s.Length)
	b.cutOff = b.cutOff || s.AtLeast
	h.total++
}

// percentile is only a lower bound if a run at or below it was cut off, as
// that one might have ended above it.
func (h *histogram) percentile(p uint64) *Span {
	var (
		below  uint64
		cutOff bool
	)
	for _, b := range h.buckets {
		below += b.count
		cutOff = cutOff || b.cutOff
		if 100*below >= p*h.total {
			return &Span{Length: b.longest, AtLeast: cutOff}
		}
	}
	return nil
}
