package cli

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/cmd/quire/internal/settings"
	"github.com/quire-mq/quire/internal/trust"
	"github.com/quire-mq/quire/internal/userfile"
)

// tokenFileBytes is more than a token takes in any encoding.
const tokenFileBytes = 4 << 10

// credentials are the files that a client command needs for a secure cluster.
type credentials struct{ ca, tokenFile settings.Path }

func (c credentials) load(cfg *client.Config) error {
	if c.ca == "" {
		if c.tokenFile != "" {
			return errors.New("--token-file needs --tls-ca, since a token is sent only over TLS")
		}
		return nil
	}
	roots, err := trust.Roots(string(c.ca))
	if err != nil {
		return fmt.Errorf("--tls-ca: %w", err)
	}
	cfg.TLS = &tls.Config{RootCAs: roots}
	if c.tokenFile == "" {
		return nil
	}
	cfg.Token, err = readToken(string(c.tokenFile))
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		// The path is left out, since it may be the token itself.
		err = failure.Err
	}
	if err != nil {
		return fmt.Errorf("cannot read --token-file: %w", err)
	}
	return nil
}

func readToken(path string) (string, error) {
	text, err := userfile.ReadText(path, tokenFileBytes)
	if err != nil {
		return "", err
	}
	switch words := strings.Fields(text); len(words) {
	case 0:
		return "", errors.New("it is empty")
	case 1:
		return words[0], nil
	}
	return "", errors.New("it holds more than a token")
}

// advise adds the flag to give, to an error that comes of its absence.
func (c credentials) advise(err error) error {
	switch {
	case errors.Is(err, client.ErrTLS) && c.ca == "":
		return fmt.Errorf("%w, with --tls-ca and --token-file", err)
	case errors.Is(err, client.ErrTLS):
		return fmt.Errorf("%w; check --tls-ca", err)
	case errors.Is(err, client.ErrUnauthenticated) && c.tokenFile == "":
		return fmt.Errorf("%w; give --token-file", err)
	}
	return err
}
