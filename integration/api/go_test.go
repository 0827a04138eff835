package api_test

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
)

// public lists the packages that the user docs show. The roles' packages and ledger can be imported too, because the
// binary and quiretest need them, but nothing is promised of them.
var public = []string{module + "client", module + "integration/quiretest"}

// listGo returns a line for each exported name of each public package.
func listGo(t *testing.T) (lines []string) {
	t.Helper()
	// The compiler's export data is in the build cache, and far quicker to load than source.
	exports := make(map[string]string)
	for _, line := range goList(t, append([]string{"-export", "-f", "{{.ImportPath}} {{.Export}}"}, public...)...) {
		path, file, _ := strings.Cut(line, " ")
		exports[path] = file
	}
	open := func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) }
	packages := importer.ForCompiler(token.NewFileSet(), "gc", open)
	for _, path := range public {
		pkg, err := packages.Import(path)
		if err != nil {
			t.Fatal(err)
		}
		lines = append(lines, listPackage(pkg)...)
	}
	return lines
}

func goList(t *testing.T, args ...string) []string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "go", append([]string{"list"}, args...)...)
	cmd.Dir, cmd.Stderr = root, t.Output()
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("go list: %v", err)
	}
	return strings.Split(strings.TrimSpace(string(out)), "\n")
}

func listPackage(pkg *types.Package) (lines []string) {
	show := func(t types.Type) string {
		return types.TypeString(unnamed(t), func(other *types.Package) string {
			if other == pkg {
				return ""
			}
			return shortPath(other)
		})
	}
	add := func(name, what string) { lines = append(lines, fmt.Sprintf("go %s.%s %s", shortPath(pkg), name, what)) }
	for _, name := range pkg.Scope().Names() {
		if !token.IsExported(name) {
			continue
		}
		switch o := pkg.Scope().Lookup(name).(type) {
		case *types.Const:
			add(name, fmt.Sprintf("const %s = %s", show(o.Type()), o.Val().ExactString()))
		case *types.Var:
			add(name, "var "+show(o.Type()))
		case *types.Func:
			add(name, show(o.Type()))
		case *types.TypeName:
			// An interface is one line, methods and all, since adding to one is a break.
			if s, ok := o.Type().Underlying().(*types.Struct); ok {
				add(name, "type struct")
				for f := range s.Fields() {
					if f.Exported() && f.Embedded() {
						add(name+"."+f.Name(), "embedded "+show(f.Type()))
					} else if f.Exported() {
						add(name+"."+f.Name(), "field "+show(f.Type()))
					}
				}
			} else {
				add(name, "type "+show(o.Type().Underlying()))
			}
			onValue := types.NewMethodSet(o.Type())
			for m := range types.NewMethodSet(types.NewPointer(o.Type())).Methods() {
				if method := m.Obj(); method.Exported() {
					receiver := name
					if onValue.Lookup(pkg, method.Name()) == nil {
						receiver = "*" + name
					}
					add(name+"."+method.Name(), fmt.Sprintf("method (%s) %s", receiver, show(method.Type())))
				}
			}
		}
	}
	return lines
}

func shortPath(pkg *types.Package) string {
	return strings.TrimPrefix(pkg.Path(), module)
}

// unnamed takes the names from a function's parameters and results, since no caller depends on them.
func unnamed(t types.Type) types.Type {
	signature, ok := t.(*types.Signature)
	if !ok || signature.TypeParams().Len() > 0 {
		return t
	}
	strip := func(tuple *types.Tuple) *types.Tuple {
		var vars []*types.Var
		for v := range tuple.Variables() {
			vars = append(vars, types.NewParam(token.NoPos, nil, "", unnamed(v.Type())))
		}
		return types.NewTuple(vars...)
	}
	return types.NewSignatureType(nil, nil, nil, strip(signature.Params()), strip(signature.Results()), signature.Variadic())
}
