package settings

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/xslices"
)

// A list is a flag that takes items separated by commas, and more each time it is repeated. A file may also give it a
// YAML list or mapping.
type list interface{ add(item string) error }

func setList(l list, text string) error {
	empty := true
	for item := range strings.SplitSeq(text, ",") {
		if item = strings.TrimSpace(item); item == "" {
			continue
		}
		if err := l.add(item); err != nil {
			return err
		}
		empty = false
	}
	if empty {
		return errors.New("the list is empty")
	}
	return nil
}

// Addresses is a flag that lists HOST:PORT addresses.
type Addresses []string

func (a *Addresses) add(addr string) error {
	if err := node.CheckAddress(addr); err != nil {
		return err
	}
	*a = append(*a, addr)
	return nil
}

// Set implements pflag.Value.
func (a *Addresses) Set(text string) error { return setList(a, text) }

func (a *Addresses) String() string { return strings.Join(*a, ",") }

// Type implements pflag.Value.
func (*Addresses) Type() string { return "ADDR,..." }

// Peers is a flag that maps ids to addresses, each written ID=HOST:PORT.
type Peers map[string]string

func (p Peers) add(item string) error {
	id, addr, ok := strings.Cut(item, "=")
	id, addr = strings.TrimSpace(id), strings.TrimSpace(addr)
	if !ok || id == "" {
		return fmt.Errorf("%q is not ID=HOST:PORT", item)
	}
	if err := node.CheckAddress(addr); err != nil {
		return err
	}
	if _, ok := p[id]; ok {
		return fmt.Errorf("id %q is listed twice", id)
	}
	p[id] = addr
	return nil
}

// Set implements pflag.Value.
func (p Peers) Set(text string) error { return setList(p, text) }

func (p Peers) String() string {
	items := xslices.Map(slices.Sorted(maps.Keys(p)), func(id string) string { return id + "=" + p[id] })
	return strings.Join(items, ",")
}

// Type implements pflag.Value.
func (Peers) Type() string { return "ID=ADDR,..." }

// A Path is a flag that names a file or directory. It reads a leading ~ as the home directory, since no shell does that
// for a settings file or a quoted value.
type Path string

// Set implements pflag.Value.
func (p *Path) Set(text string) error {
	if rest, tilde := strings.CutPrefix(text, "~"); tilde {
		if rest != "" && rest[0] != '/' {
			return errors.New("~ stands only for your own home directory, as in ~/quire; give the full path")
		}
		home, err := os.UserHomeDir()
		if err != nil {
			return fmt.Errorf("cannot expand ~: %w", err)
		}
		text = home + rest
	}
	*p = Path(text)
	return nil
}

func (p *Path) String() string { return string(*p) }

// Type implements pflag.Value.
func (*Path) Type() string { return "PATH" }
