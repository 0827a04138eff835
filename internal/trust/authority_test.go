package trust

import (
	"log/slog"
	"path/filepath"
	"strings"
	"testing"
)

func TestWrongDirectorySuggestsTheRightOne(t *testing.T) {
	top := newCluster(t).dir
	node := filepath.Join(top, NodeDir)
	load := func(dir string) error {
		_, err := Load(dir, slog.New(slog.DiscardHandler))
		return err
	}
	for name, tc := range map[string]struct {
		err  error
		want string
	}{
		"load":           {load(top), node + "?"},
		"renew":          {Renew(node, nil), top + "?"},
		"reset":          {ResetAdmin(node), top + "?"},
		"load elsewhere": {load(t.TempDir()), ""},
	} {
		if tc.err == nil {
			t.Errorf("%s succeeded", name)
		} else if _, got, _ := strings.Cut(tc.err.Error(), "did you mean "); got != tc.want {
			t.Errorf("%s: got %v, want it to suggest %q", name, tc.err, tc.want)
		}
	}
}
