package settings

import (
	"errors"
	"fmt"
	"os"
	"strings"
)

// A Path is a flag that names a file or directory. It reads a leading ~ as the
// home directory, since no shell does that for a settings file or a quoted value.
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
