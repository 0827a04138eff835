package machine

import (
	"crypto/sha256"
	"slices"
	"strings"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
)

const (
	adminName = "admin"
	// maxRights bounds the names and prefixes that a broker looks through at every call.
	maxRights = 100
	// minRate catches a rate that was given without its unit.
	minRate = 1 << 10
)

func (d *decision) createToken(given *metaapi.Token) refusal {
	if refusal := checkToken(given); refusal != nil {
		return refusal
	}
	token := *given
	token.Revoked = false
	sameHash := d.state.Token(token.Hash)
	if sameHash != nil {
		token.ID = sameHash.ID
	}
	sameName := d.state.TokenNamed(token.Name)
	switch {
	case token.Equals(sameHash):
		return nil
	case sameName != nil && !sameName.Revoked:
		return refuse(metaapi.Code_TOKEN_EXISTS, "token %q already exists", token.Name)
	case sameHash != nil:
		return invalid("the secret has been used before; draw another")
	case token.Name == adminName:
		return invalid("the name %q is kept for the token that admin.sha256 stands for", adminName)
	}
	token.ID = d.issue()
	d.change(metaapi.Change{Token: &token})
	return nil
}

func checkToken(t *metaapi.Token) refusal {
	if t == nil {
		return invalid("the command has no token")
	}
	if err := limits.CheckName("token", t.Name); err != nil {
		return invalid("%v", err)
	}
	prefixes := slices.Concat(t.Produce, t.Consume, t.Admin)
	names := slices.Concat(t.ProduceNames, t.ConsumeNames, t.AdminNames)
	if count := len(prefixes) + len(names); count < 1 || count > maxRights {
		return invalid("a token has rights on 1 to %d names and prefixes, not %d", maxRights, count)
	}
	for _, name := range names {
		if limits.CheckName("topic", name) != nil {
			return invalid("nothing can be named %.64q; each right names one thing, "+
				"and the only wildcard is a * that ends a prefix", name)
		}
	}
	for _, prefix := range prefixes {
		// "." and ".." can begin a name, though they are not names themselves.
		if prefix != "" && prefix != "." && prefix != ".." && limits.CheckName("topic", prefix) != nil {
			return invalid("no name can begin with %.64q; a prefix has no wildcards within it", prefix)
		}
	}
	for _, rate := range []int64{t.ProduceRate, t.ConsumeRate} {
		if rate != 0 && rate < minRate {
			return invalid("a token's rate is at least %d bytes a second, not %d", minRate, rate)
		}
	}
	return checkHash(t.Hash)
}

func checkHash(hash string) refusal {
	if len(hash) != 2*sha256.Size || strings.Trim(hash, "0123456789abcdef") != "" {
		return invalid("a token's hash is the %d bytes of a SHA-256", sha256.Size)
	}
	return nil
}

// revokeHash also bars a hash that no token has. Such a token was made and revoked after the backup that the metadata
// comes from, and a broker's old admin.sha256 would make it again.
func (d *decision) revokeHash(hash string) {
	token := d.state.Token(hash)
	if token == nil && d.state.Format() >= 2 && checkHash(hash) == nil {
		token = &metaapi.Token{Hash: hash}
	}
	d.revokeToken(token)
}

func (d *decision) revokeToken(t *metaapi.Token) {
	if t != nil && !t.Revoked {
		revoked := *t
		revoked.Revoked = true
		d.change(metaapi.Change{Token: &revoked})
	}
}

// seedAdmin ignores a hash that it has seen, so that a broker with an old file neither brings a revoked token back nor
// replaces a newer one.
func (d *decision) seedAdmin(hash string) refusal {
	if refusal := checkHash(hash); refusal != nil || d.state.Token(hash) != nil {
		return refusal
	}
	d.revokeToken(d.state.TokenNamed(adminName))
	d.change(metaapi.Change{Token: &metaapi.Token{Hash: hash, ID: d.issue(), Name: adminName, Admin: []string{""}}})
	return nil
}
