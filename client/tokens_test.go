package client_test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/quire-mq/quire/client"
)

func TestATokenIsNeverPrinted(t *testing.T) {
	cfg := client.Config{Brokers: []string{"127.0.0.1:1"}, TLS: new(tls.Config), Token: "swordfish"}
	c, err := client.New(cfg)
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	var out strings.Builder
	fmt.Fprintf(&out, "%v %+v %#v %s %v %+v", cfg, cfg, cfg, cfg, &cfg, c)
	slog.New(slog.NewTextHandler(&out, nil)).Info("", "config", cfg)
	slog.New(slog.NewJSONHandler(&out, nil)).Info("", "config", cfg)
	for _, bad := range []client.Config{{Token: cfg.Token}, {TLS: cfg.TLS, Token: cfg.Token + "\n"}} {
		_, err := client.New(bad)
		if fmt.Fprintln(&out, err); !errors.Is(err, client.ErrInvalid) {
			t.Errorf("%v: got %v", bad, err)
		}
	}
	if strings.Contains(out.String(), cfg.Token) || !strings.Contains(out.String(), "Brokers:[127.0.0.1:1]") {
		t.Error(out.String())
	}
}
