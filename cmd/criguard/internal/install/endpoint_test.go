package install

import "testing"

func TestEndpointFor(t *testing.T) {
	const plain, crio = "unix:///run/criguard/cri.sock", "unix:///run/criguard/run/crio/crio.sock"
	for runtime, want := range map[string]string{
		"unix:///run/containerd/containerd.sock": plain,
		"unix:///var/run/crio/crio.sock":         crio,
		"/run/crio/crio.sock":                    crio,
	} {
		got := endpointFor(runtime)
		if got != want || endpointFor(got) != got {
			t.Errorf("%s gives %s and then %s, want %s", runtime, got, endpointFor(got), want)
		}
		if isCriguard(runtime) || !isCriguard(got) {
			t.Errorf("%s and %s are not told apart", runtime, got)
		}
	}
}
