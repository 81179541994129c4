// Package metricstext writes metrics in Prometheus's text format.
package metricstext

import (
	"errors"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"
)

// Of returns the page. With an error it still has the metrics that could be gathered.
func Of(source prometheus.Gatherer) (string, error) {
	var page strings.Builder
	families, err := source.Gather()
	for _, family := range families {
		_, writeErr := expfmt.MetricFamilyToText(&page, family)
		err = errors.Join(err, writeErr)
	}
	return page.String(), err
}
