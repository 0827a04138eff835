package meta

import "github.com/quire-mq/quire/internal/gen/metaapi"

// RevokedHashes returns the hashes of the revoked tokens, in no order.
func (s *State) RevokedHashes() (hashes []string) {
	for hash, token := range s.tokens {
		if token.Revoked {
			hashes = append(hashes, hash)
		}
	}
	return hashes
}

// KeepsRevoked reports whether a bookie is of a release that keeps the hashes of revoked tokens.
func KeepsRevoked(bookie *metaapi.Node) bool { return bookie.Format >= 2 }
