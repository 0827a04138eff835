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
)

// maxFile stops a path given by mistake from being read into memory whole.
const maxFile = 1 << 20

// FromFile sets each flag that has not been set from a YAML file whose keys are
// the flags' names. It refuses any other key.
func FromFile(flags *pflag.FlagSet, path string) error {
	f, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("cannot read the settings: %w", err)
	}
	defer func() { _ = f.Close() }()
	data, err := io.ReadAll(io.LimitReader(f, maxFile+1))
	if err != nil {
		return fmt.Errorf("cannot read the settings: %w", err)
	}
	if len(data) > maxFile {
		return fmt.Errorf("%s is over 1MiB, the limit for a settings file", path)
	}
	if err := fromYAML(flags, data); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

func fromYAML(flags *pflag.FlagSet, data []byte) error {
	pairs, err := parse(decode(data))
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
	if strings.Contains(text, unreadable) {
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
		if on := false; flag.Value.Type() == "bool" && !isNull(value) && value.Decode(&on) == nil {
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
