package access

import "context"

// ChangeIndex takes any token.
func (g *Guard) ChangeIndex(ctx context.Context) (int64, error) {
	if _, err := g.identify(ctx); err != nil {
		return 0, err
	}
	return g.next.ChangeIndex(ctx)
}
