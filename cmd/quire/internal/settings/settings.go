// Package settings fills in flags from the environment and from a YAML file.
//
// The flags are the only definition of a setting: a variable or a key is named after its flag and parsed by it. A flag
// that has been set is never touched, so calling FromEnv and then FromFile makes a flag beat its variable, and a
// variable beat the file.
package settings

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"

	"github.com/quire-mq/quire/internal/userfile"
)

// FromEnv sets each flag that has not been set from its variable: --ledger-age from QUIRE_LEDGER_AGE. An empty variable
// counts as absent.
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

// FromFile sets each flag that has not been set from a YAML file whose keys are the flags' names. It refuses any other
// key.
func FromFile(flags *pflag.FlagSet, path string) error {
	text, err := userfile.ReadText(path, 1<<20)
	if err != nil {
		return fmt.Errorf("cannot read the settings: %w", err)
	}
	if err := fromYAML(flags, text); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// undecodable stands in for bytes that are not UTF-8, such as the letters of a Windows code page. They do no harm in a
// comment.
const undecodable = "\ufffd"

func fromYAML(flags *pflag.FlagSet, text string) error {
	pairs, err := parse(strings.ToValidUTF8(text, undecodable))
	if err != nil {
		return err
	}
	lines := map[string]int{}
	for i := 0; i < len(pairs); i += 2 {
		key, value := pairs[i], pairs[i+1]
		if first, ok := lines[key.Value]; ok {
			return fmt.Errorf("line %d: key %q was already given on line %d", key.Line, key.Value, first)
		}
		lines[key.Value] = key.Line
		if err := apply(flags, key.Value, value); err != nil {
			return fmt.Errorf("line %d: %w", key.Line, err)
		}
	}
	return nil
}

// parse returns the keys and values of a file's one mapping, alternating.
func parse(text string) ([]*yaml.Node, error) {
	var pairs []*yaml.Node
	for decoder := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return pairs, nil
		} else if err != nil {
			return nil, fmt.Errorf("not valid YAML: %s%s", strings.TrimPrefix(err.Error(), "yaml: "), likelyCause(text))
		}
		switch root := document.Content[0]; {
		case isNull(root):
		case root.Kind != yaml.MappingNode:
			return nil, fmt.Errorf("line %d: want one `key: value` a line%s", root.Line, likelyCause(text))
		case pairs != nil:
			return nil, fmt.Errorf("line %d: a second YAML document begins; the settings must be in one", document.Line)
		default:
			pairs = root.Content
		}
	}
}

func apply(flags *pflag.FlagSet, key string, value *yaml.Node) error {
	flag := flags.Lookup(key)
	if flag == nil {
		var keys []string
		flags.VisitAll(func(f *pflag.Flag) { keys = append(keys, f.Name) })
		return fmt.Errorf("unknown key %q; the keys are %s", key, strings.Join(keys, ", "))
	}
	text, err := flagText(flag, value)
	if err != nil {
		return fmt.Errorf("%s %w", key, err)
	}
	if strings.Contains(text, undecodable) {
		return fmt.Errorf("%s is in an unknown encoding; save the file as UTF-8", key)
	}
	if flag.Changed {
		return nil
	}
	return set(flag, key, text)
}

// flagText returns a value as it would be typed after its flag.
func flagText(flag *pflag.Flag, value *yaml.Node) (string, error) {
	value = resolve(value)
	_, isList := flag.Value.(list)
	if !isList || value.Kind == yaml.ScalarNode {
		// Only the decoder knows YAML's other spellings, such as yes and off.
		var on bool
		if flag.Value.Type() == "bool" && !isNull(value) && value.Decode(&on) == nil {
			return strconv.FormatBool(on), nil
		}
		return scalar(value)
	}
	var text strings.Builder
	for i, item := range value.Content {
		s, err := scalar(resolve(item))
		if err != nil {
			return "", errors.New("must be a list of plain values")
		}
		separator := ","
		if value.Kind == yaml.MappingNode && i%2 == 0 {
			separator = "="
		}
		text.WriteString(s + separator)
	}
	return strings.TrimSuffix(text.String(), ","), nil
}

func scalar(value *yaml.Node) (string, error) {
	switch {
	case value.Kind != yaml.ScalarNode:
		return "", errors.New("takes a single value")
	case isNull(value):
		return "", errors.New("has no value")
	}
	return value.Value, nil
}

func resolve(value *yaml.Node) *yaml.Node {
	if value.Kind == yaml.AliasNode {
		return value.Alias
	}
	return value
}

func isNull(value *yaml.Node) bool { return value.ShortTag() == "!!null" }

// likelyCause looks, in text that is not valid YAML, for mistakes that are hard to see and that the parser does not
// name. It returns words to add to the error, or none.
func likelyCause(text string) string {
	for i, line := range strings.Split(text, "\n") {
		line, _, _ = strings.Cut(line, "#")
		switch {
		case strings.Contains(line, "\x00"):
			return fmt.Sprintf("; line %d has a NUL, so save the file as UTF-8", i+1)
		case strings.HasPrefix(strings.TrimLeft(line, " "), "\t"):
			return fmt.Sprintf("; line %d is indented with a tab, so use spaces", i+1)
		case strings.Contains(line, "\u00a0"):
			return fmt.Sprintf("; line %d has a no-break space, so type it again", i+1)
		case strings.HasPrefix(line, "```"):
			return fmt.Sprintf("; line %d is a Markdown fence, so remove it", i+1)
		}
	}
	return ""
}
