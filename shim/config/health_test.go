package config

import (
	"testing"
	"time"
)

func TestTerms(t *testing.T) {
	const s = time.Second
	for _, test := range []struct {
		set                         Health
		kubeletLease, kubeletStatus time.Duration
		want                        Health
		refused                     bool
	}{
		{Health{}, 0, 0, Health{40 * s, 10 * s}, false},
		{Health{}, 120 * s, 60 * s, Health{120 * s, 10 * s}, false},
		{Health{}, 40 * s, 4 * s, Health{40 * s, 4 * s}, false},
		{Health{}, 20 * s, 10 * s, Health{20 * s, 5 * s}, false},
		{Health{LeaseDuration: 8 * s}, 40 * s, 10 * s, Health{8 * s, 2 * s}, false},
		{Health{RenewInterval: 60 * s}, 120 * s, 10 * s, Health{120 * s, 60 * s}, false},
		{Health{RenewInterval: 40 * s}, 40 * s, 10 * s, Health{40 * s, 10 * s}, true},
	} {
		if got, err := test.set.Terms(test.kubeletLease, test.kubeletStatus); got != test.want || (err != nil) != test.refused {
			t.Errorf("%+v: got %+v, %v", test, got, err)
		}
	}
}
