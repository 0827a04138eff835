// Package settings fills in flags from the environment and from a YAML file.
//
// The flags are the only definition of a setting: a variable or a key is named
// after its flag and parsed by it. A flag that has been set is never touched, so
// calling FromEnv and then FromFile makes a flag beat its variable, and a
// variable beat the file.
package settings

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"
)

// FromEnv sets each flag that has not been set from its variable: --ledger-age
// from QUIRE_LEDGER_AGE. An empty variable counts as absent.
func FromEnv(flags *pflag.FlagSet) error {
	var err error
	flags.VisitAll(func(flag *pflag.Flag) {
		variable := "QUIRE_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		if text := os.Getenv(variable); err == nil && text != "" && !flag.Changed {
			err = set(flag, variable, text)
		}
	})
	return err
}

// set gives a flag a value that the user wrote under the given name.
func set(flag *pflag.Flag, name, text string) error {
	if err := flag.Value.Set(text); err != nil {
		if flag.Value.Type() == "bool" {
			return fmt.Errorf("%s is %q: want true or false", name, text)
		}
		return fmt.Errorf("%s is %q: %w", name, text, err)
	}
	flag.Changed = true
	return nil
}
