package check

import (
	"slices"
	"testing"

	"sigs.k8s.io/kustomize/kyaml/yaml"
)

func TestPrometheusScrapesEveryNodeThatComposeStarts(t *testing.T) {
	var compose struct {
		Services map[string]struct {
			Environment map[string]string
			Profiles    []string
		}
	}
	var prometheus struct {
		Jobs []struct {
			Static []struct{ Targets []string } `yaml:"static_configs"`
		} `yaml:"scrape_configs"`
	}
	for path, into := range map[string]any{"../compose.yaml": &compose, "../monitoring/prometheus.yaml": &prometheus} {
		if err := yaml.Unmarshal([]byte(read(t, path)), into); err != nil {
			t.Fatal(err)
		}
	}
	var want []string
	for name, service := range compose.Services {
		if len(service.Profiles) == 0 {
			want = append(want, name+service.Environment["QUIRE_HTTP"])
		}
	}
	slices.Sort(want)
	if got := slices.Sorted(slices.Values(prometheus.Jobs[0].Static[0].Targets)); !slices.Equal(got, want) {
		t.Errorf("the targets are %v, want %v", got, want)
	}
}
