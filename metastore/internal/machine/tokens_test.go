package machine

import (
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

func hash(digit string) string { return strings.Repeat(digit, 64) }

func createToken(name, digit string, prefixes ...string) command {
	return &metaapi.Command{CreateToken: &metaapi.CreateToken{Token: &metaapi.Token{Name: name, Hash: hash(digit), Produce: prefixes}}}
}

func revoke(digit string) command {
	return &metaapi.Command{RevokeToken: &metaapi.RevokeToken{Hash: hash(digit)}}
}

func seedAdmin(digit string) command {
	return &metaapi.Command{SeedAdmin: &metaapi.SeedAdmin{Hash: hash(digit)}}
}

func TestATokensNameIsFreedByRevokingAndItsSecretNever(t *testing.T) {
	s := newScript(t)
	s.twice(createToken("app", "1", "a"))
	s.refused(createToken("app", "2", "a"), metaapi.Code_TOKEN_EXISTS, "app")
	s.refused(createToken("app", "1", "b"), metaapi.Code_TOKEN_EXISTS, "app")
	s.refused(createToken("other", "1", "a"), metaapi.Code_INVALID, "used before")
	s.twice(revoke("1"))
	s.refused(createToken("app", "1", "a"), metaapi.Code_INVALID, "used before")
	s.twice(createToken("app", "2", "b"))
	s.idle(revoke("1"))
	s.twice(revoke("3"))
	s.refused(createToken("late", "3", "a"), metaapi.Code_INVALID, "used before")
	s.idle(seedAdmin("3"))
	equal(s, "the name's token", s.TokenNamed("app"), s.Token(hash("2")))
	equal(s, "its being revoked", s.Token(hash("2")).Revoked, false)
}

func TestBadTokensAreRefused(t *testing.T) {
	s := newScript(t)
	slow := createToken("app", "1", "a")
	slow.CreateToken.Token.ConsumeRate = 10
	for words, c := range map[string]command{
		"no token":    {CreateToken: &metaapi.CreateToken{}},
		"token name":  createToken("an app", "1", "a"),
		"not 0":       createToken("app", "1"),
		"not 101":     createToken("app", "1", make([]string, 101)...),
		"wildcards":   createToken("app", "1", "orders*"),
		"at least":    slow,
		"SHA-256":     createToken("app", "x", "a"),
		"bytes of a":  seedAdmin("12"),
		"is kept for": createToken("admin", "1", "a"),
	} {
		s.refused(c, metaapi.Code_INVALID, words)
	}
}

func TestOnlyAHashNeverSeenBecomesTheAdminToken(t *testing.T) {
	s := newScript(t)
	s.twice(seedAdmin("1"))
	s.twice(seedAdmin("2"))
	equal(s, "the first one's being revoked", s.Token(hash("1")).Revoked, true)
	s.idle(seedAdmin("1"))
	s.do(revoke("2"))
	s.idle(seedAdmin("2"))
	s.do(createToken("app", "3", "a"))
	s.idle(seedAdmin("3"))
}

func TestARestoreKeepsTokensAndRevocations(t *testing.T) {
	s := newScript(t)
	s.do(createToken("old", "1", "a"))
	s.do(createToken("new", "2", "a"))
	s.do(revoke("1"))
	restored := Restored(must(meta.DecodeBackup(must(meta.EncodeBackup(s.Snapshot())))), "lineage")
	for _, token := range []*metaapi.Token{s.TokenNamed("old"), s.TokenNamed("new")} {
		equal(s, token.Name+"'s being kept", restored.Token(token.Hash).Equals(token), true)
	}
}
