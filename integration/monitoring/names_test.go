package monitoring

import (
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/quire-mq/quire/internal/testkit"
)

var (
	metricName = regexp.MustCompile(`\b(quire|process|go)_[a-z0-9_]+`)
	typeLine   = regexp.MustCompile(`(?m)^# TYPE (\S+) (\S+)$`)
)

func TestEveryMetricNamedIsExportedAndEveryOneExportedIsDocumented(t *testing.T) {
	t.Parallel()
	c := quire.NewCluster(t, 1, 3, 1).Secure().Start()
	work(t, c)
	// A query needs the name of a series, which a histogram's own name is not.
	families, series := make(map[string]bool), make(map[string]bool)
	for _, n := range c.Nodes() {
		page := scrape(t, n)
		for _, match := range typeLine.FindAllStringSubmatch(page, -1) {
			families[match[1]] = true
		}
		for line := range strings.Lines(page) {
			if !strings.HasPrefix(line, "#") {
				series[line[:strings.IndexAny(line, "{ ")]] = true
			}
		}
	}

	for path, exported := range map[string]map[string]bool{rules: series, ruleTests: series, dashboard: series, manual: families} {
		names := metricName.FindAllString(read(t, path), -1)
		if len(names) == 0 {
			t.Errorf("%s names no metric", path)
		}
		for _, name := range names {
			// What the library can tell of a process depends on the system.
			if !exported[name] && (runtime.GOOS == "linux" || !strings.HasPrefix(name, "process_")) {
				t.Errorf("%s names %s, which no node exports", path, name)
			}
		}
	}
	documented := metricName.FindAllString(read(t, manual), -1)
	for name := range families {
		if strings.HasPrefix(name, "quire_") && !slices.Contains(documented, name) {
			t.Errorf("%s is missing from %s", name, manual)
		}
	}
}

func TestEveryAlertIsTestedBothWaysAndDocumented(t *testing.T) {
	t.Parallel()
	var ruleFile struct {
		Groups []struct{ Rules []struct{ Alert string } }
	}
	testkit.Check(t, yaml.Unmarshal([]byte(read(t, rules)), &ruleFile))
	var testFile struct {
		Tests []struct {
			Checks []struct {
				Alertname string
				Alerts    []yaml.Node `yaml:"exp_alerts"`
			} `yaml:"alert_rule_test"`
		}
	}
	testkit.Check(t, yaml.Unmarshal([]byte(read(t, ruleTests)), &testFile))
	fires, quiet := make(map[string]bool), make(map[string]bool)
	for _, test := range testFile.Tests {
		for _, check := range test.Checks {
			if len(check.Alerts) > 0 {
				fires[check.Alertname] = true
			} else {
				quiet[check.Alertname] = true
			}
		}
	}

	var alerts []string
	for _, group := range ruleFile.Groups {
		for _, rule := range group.Rules {
			alerts = append(alerts, rule.Alert)
			if !fires[rule.Alert] || !quiet[rule.Alert] {
				t.Errorf("%s needs a test in which it fires, and one in which it does not", rule.Alert)
			}
		}
	}
	documented := regexp.MustCompile(`\bQuire[A-Z]\w+`).FindAllString(read(t, manual), -1)
	if len(alerts) == 0 || !slices.Equal(alerts, documented) {
		t.Errorf("the alerts are\n%v\nbut the manual lists\n%v", alerts, documented)
	}
}
