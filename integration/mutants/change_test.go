// Package mutants shows that the tests can fail. It breaks the product one way
// at a time, through a build overlay, and requires a named test to catch it.
//
// A comment such as "//mutant:fence" marks each line of the product that a mutant
// changes. The mark moves with its line, and a change describes the line's shape,
// so renaming or moving the code leaves the mutant as it is.
package mutants

import (
	"encoding/json"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// A change rewrites the code of one marked line, as regexp's ReplaceAllString does.
type change struct {
	mark        string
	pattern     *regexp.Regexp
	replacement string
}

func replace(mark, pattern, replacement string) change {
	return change{mark, regexp.MustCompile(pattern), replacement}
}

// condition matches the header of an if or a case. Its second group is what is tested.
const condition = `^(if (?:.*; )?|case )(.*)( \{|:)$`

func never(mark string) change  { return replace(mark, condition, "${1}false && ($2)$3") }
func always(mark string) change { return replace(mark, condition, "${1}true || ($2)$3") }

// skip leaves a statement in place, so that its variables are still used, but never runs it.
func skip(mark string) change { return replace(mark, `^.+$`, "if false { $0 }") }

var markedLine = regexp.MustCompile(`(?m)^\s*(\S.*?) +//mutant:([a-z-]+)$`)

// A source is the product's tree.
type source struct {
	root string
	// files has the path of the file that holds each mark.
	files map[string]string
}

func findMarks(t *testing.T) source {
	t.Helper()
	root, err := filepath.Abs("../..")
	if err != nil {
		t.Fatal(err)
	}
	s := source{root: root, files: make(map[string]string)}
	err = filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".go" {
			return err
		}
		text, err := os.ReadFile(path)
		if !strings.Contains(string(text), "//mutant:") {
			return err
		}
		for _, line := range markedLine.FindAllStringSubmatch(string(text), -1) {
			mark := line[2]
			if other, ok := s.files[mark]; ok {
				t.Errorf("the mark %q is in both %s and %s", mark, other, path)
			}
			s.files[mark] = path
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return s
}

// apply returns the new text of each file that the changes touch.
func (s source) apply(t *testing.T, changes []change) map[string]string {
	t.Helper()
	texts := make(map[string]string)
	for _, c := range changes {
		path, ok := s.files[c.mark]
		if !ok {
			t.Fatalf("no line has the mark %q", c.mark)
		}
		if _, ok := texts[path]; !ok {
			text, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			texts[path] = string(text)
		}
		texts[path] = markedLine.ReplaceAllStringFunc(texts[path], func(line string) string {
			parts := markedLine.FindStringSubmatch(line)
			code, mark := parts[1], parts[2]
			if mark != c.mark {
				return line
			}
			if !c.pattern.MatchString(code) {
				t.Fatalf("the line with the mark %q does not match %s: %s", mark, c.pattern, code)
			}
			return c.pattern.ReplaceAllString(code, c.replacement)
		})
	}
	return texts
}

// overlay writes the changed files, and returns the path of an overlay that puts them in place.
func (s source) overlay(t *testing.T, changes []change) string {
	t.Helper()
	dir := t.TempDir()
	write := func(name string, contents []byte) string {
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path, contents, 0o600); err != nil {
			t.Fatal(err)
		}
		return path
	}
	var overlay struct{ Replace map[string]string }
	overlay.Replace = make(map[string]string)
	for path, text := range s.apply(t, changes) {
		overlay.Replace[path] = write(strconv.Itoa(len(overlay.Replace))+".go", []byte(text))
	}
	contents, err := json.Marshal(overlay)
	if err != nil {
		t.Fatal(err)
	}
	return write("overlay.json", contents)
}
