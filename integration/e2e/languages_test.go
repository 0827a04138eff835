//go:build python

package e2e

import (
	"net"
	"path/filepath"
	"testing"
)

// generate returns a new directory that holds a language's code for broker.thrift.
func generate(t *testing.T, language string) string {
	t.Helper()
	dir := t.TempDir()
	tool(t, "../..", "thrift", "--gen", language, "-out", dir, "broker/broker.thrift")
	return dir
}

func TestThriftCodeIsInANamespace(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ language, file, declaration string }{
		{"c_glib", "quire_broker_types.h", "QuireQueue"},
		{"cpp", "broker_types.h", "namespace quire {"},
		{"d", "quire/broker_types.d", "module quire.broker_types;"},
		{"dart", "quire/lib/quire.dart", "library quire;"},
		{"delphi", "Quire.pas", "unit Quire;"},
		{"haxe", "quire/Queue.hx", "package quire;"},
		{"java", "io/github/quiremq/Queue.java", "package io.github.quiremq;"},
		{"kotlin", "io/github/quiremq/Queue.kt", "package io.github.quiremq"},
		{"netstd", "Quire/Queue.cs", "namespace Quire"},
		{"perl", "Quire/Types.pm", "package Quire::Queue;"},
		{"php", "Quire/Queue.php", "namespace Quire;"},
		{"rb", "broker_types.rb", "module Quire"},
	} {
		t.Run(c.language, func(t *testing.T) {
			wantParts(t, read(t, filepath.Join(generate(t, c.language), c.file)), c.declaration)
		})
	}
}

// Each program in testdata/languages sends a message and prints what it receives, and then the
// code of a refusal. The paths of the libraries are Debian's.
func TestThriftClientsInOtherLanguagesWork(t *testing.T) {
	t.Parallel()
	const jars = ".:/usr/share/java/thrift.jar:/usr/share/java/slf4j-api.jar"
	c := newServer(t).Start()
	host, port, _ := net.SplitHostPort(c.Brokers[0].Addr)
	for _, l := range []struct {
		language, generator, file string
		build, run                []string
	}{
		{
			"java", "java:generated_annotations=suppress", "Shop.java",
			[]string{"javac", "-nowarn", "-cp", jars, "-d", ".", "Shop.java"}, []string{"java", "-cp", jars, "shop.Shop"},
		},
		{
			"cpp", "cpp:no_skeleton", "shop.cpp",
			[]string{"sh", "-c", "g++ -o shop *.cpp -lthrift"}, []string{"./shop"},
		},
		{"ruby", "rb", "shop.rb", nil, []string{"ruby", "-I.", "shop.rb"}},
		{"php", "php", "shop.php", nil, []string{"php", "shop.php"}},
	} {
		t.Run(l.language, func(t *testing.T) {
			dir := generate(t, l.generator)
			write(t, filepath.Join(dir, l.file), read(t, "testdata/languages/"+l.file))
			if l.build != nil {
				tool(t, dir, l.build[0], l.build[1:]...)
			}
			c.Command(t, "topic", "create", l.language).Output()
			wantText(t, tool(t, dir, l.run[0], append(l.run[1:], host, port, l.language)...), "colour=red\n4")
		})
	}
}
