package api_test

import (
	"fmt"
	"regexp"
	"strings"
)

var (
	comment = regexp.MustCompile(`(?s:/\*.*?\*/)|//.*`)
	opening = regexp.MustCompile(`^(enum|struct|exception|service) (\w+) \{$`)
	value   = regexp.MustCompile(`^(\w+) = (\d+),?$`)
	// A required field does not match, since adding one would break every older peer.
	field = regexp.MustCompile(`^(\d+): ((?:optional )?[\w<>]+) (\w+)(?: = \S+)?$`)
	call  = regexp.MustCompile(`^([\w<>]+) (\w+)\((.*?)\)( throws \(.*\))?$`)
)

// listThrift returns a line for each type, field, enum value, call and argument. It knows
// only the forms that broker.thrift uses, and refuses any other so that none goes unlisted.
func listThrift(idl string) (lines []string, _ error) {
	add := func(name, what string) { lines = append(lines, "thrift "+name+" "+what) }
	var within string
	for line := range strings.Lines(comment.ReplaceAllString(idl, "")) {
		line = strings.Join(strings.Fields(line), " ")
		if m := opening.FindStringSubmatch(line); m != nil {
			within = m[2]
			add(within, m[1])
		} else if m := value.FindStringSubmatch(line); m != nil {
			add(within+"."+m[1], "= "+m[2])
		} else if m := field.FindStringSubmatch(line); m != nil {
			add(within+"."+m[3], "field "+m[1]+": "+m[2])
		} else if m := call.FindStringSubmatch(line); m != nil {
			add(within+"."+m[2], "call returns "+m[1]+m[4])
			for _, argument := range strings.FieldsFunc(m[3], func(r rune) bool { return r == ',' }) {
				a := field.FindStringSubmatch(strings.TrimSpace(argument))
				if a == nil {
					return nil, fmt.Errorf("cannot list the argument %q of %s", argument, m[2])
				}
				add(within+"."+m[2]+"."+a[3], "argument "+a[1]+": "+a[2])
			}
		} else if scope, ok := strings.CutPrefix(line, "namespace "); ok {
			add("namespace", scope)
		} else if line != "" && line != "}" {
			return nil, fmt.Errorf("cannot list the Thrift line %q", line)
		}
	}
	return lines, nil
}
