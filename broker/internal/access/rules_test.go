package access

import (
	"context"
	"encoding/hex"
	"log/slog"
	"net"
	"reflect"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/testcluster/secrets"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/trust"
	"github.com/quire-mq/quire/metastore"
)

// newGuard returns a guard on a real metastore. It has no services, so a call that gets past its rule panics.
func newGuard(t *testing.T) *Guard {
	t.Helper()
	store := testkit.Must(metastore.Start(t.Context(), metastore.Config{Dir: t.TempDir()}))(t)
	pool := rpc.NewPool(new(net.Dialer).DialContext, time.Minute)
	mirror := meta.NewMirror(meta.NewClient(pool, []string{store.Addr()}, ""))
	var running sync.WaitGroup
	running.Go(func() { _ = mirror.Run(t.Context(), func(*meta.State, *metaapi.Update) {}) })
	t.Cleanup(func() {
		running.Wait()
		pool.Close()
		testkit.Check(t, store.Close())
	})
	logger := slog.New(slog.DiscardHandler)
	credentials := testkit.Must(trust.Load(secrets.New(t).NodeDir(), logger))(t)
	return NewGuard(NewAuthenticator(NewRevocations(mirror, 0), credentials, logger, nil), Services{})
}

// createToken records a token whose secret is its name.
func createToken(t *testing.T, g *Guard, token *metaapi.Token) {
	t.Helper()
	hash := authtoken.HashOf(token.Name)
	token.Hash = hex.EncodeToString(hash[:])
	testkit.Must(g.mirror.Propose(t.Context(), &metaapi.Command{CreateToken: &metaapi.CreateToken{Token: token}}))(t)
}

// refusalOf makes a call in which every name is "orders", and returns the code that its rule refuses it
// with, or 0. An INVALID request has got past its rule, since that refusal is the service's.
func refusalOf(ctx context.Context, g *Guard, call string) (code brokerapi.ErrorCode) {
	method := reflect.ValueOf(g).MethodByName(call)
	args := []reflect.Value{reflect.ValueOf(ctx)}
	for i := 1; i < method.Type().NumIn(); i++ {
		args = append(args, naming("orders", method.Type().In(i)))
	}
	defer func() { _ = recover() }() // The call has reached its service.
	results := method.Call(args)
	if refusal, ok := reflect.TypeAssert[*fault.Error](results[len(results)-1]); ok && refusal.Code != fault.Invalid {
		return refusal.Code
	}
	return 0
}

// naming returns a value in which every string is a name, and every list has one element.
func naming(name string, typ reflect.Type) reflect.Value {
	v := reflect.New(typ).Elem()
	switch typ.Kind() {
	case reflect.String:
		v.SetString(name)
	case reflect.Pointer:
		v.Set(naming(name, typ.Elem()).Addr())
	case reflect.Slice:
		v.Set(reflect.Append(v, naming(name, typ.Elem())))
	case reflect.Struct:
		for i := range typ.NumField() {
			v.Field(i).Set(naming(name, typ.Field(i).Type))
		}
	}
	return v
}

func TestEveryCallNeedsItsRight(t *testing.T) {
	g := newGuard(t)
	createToken(t, g, &metaapi.Token{Name: "unrelated", Consume: []string{"other"}})
	createToken(t, g, &metaapi.Token{Name: "producer", Produce: []string{"ord"}})
	createToken(t, g, &metaapi.Token{Name: "consumer", Consume: []string{"ord"}})
	createToken(t, g, &metaapi.Token{Name: "owner", Admin: []string{"ord"}})
	createToken(t, g, &metaapi.Token{Name: "operator", Admin: []string{""}})
	revoked := &metaapi.Token{Name: "revoked", Admin: []string{""}}
	createToken(t, g, revoked)
	revoke := &metaapi.Command{RevokeToken: &metaapi.RevokeToken{Hash: revoked.Hash}}
	testkit.Must(g.mirror.Propose(t.Context(), revoke))(t)

	allowed := make(map[string]string)
	for tokens, calls := range map[string]string{
		"unrelated producer consumer owner operator": `ChangeIndex ListTopics ListGroups ListQueues
			ListGroupRecords ListTransactorRecords`,
		"producer consumer owner operator": "DescribeTopic Route Seek",
		"producer owner operator": `IssueProducer Produce Send InitTransactor
			InitKafkaTransactor EndKafkaTransaction TransactorRecords`,
		"consumer owner operator": `Fetch Receive Heartbeat SubmitPlan Commit LeaveGroup SeekGroup DescribeGroup
			DescribeQueue ListJobs Lease Settle CallClassicGroup CommitOffsets GroupRecords`,
		"owner operator": `EndTransaction AddToTransaction
			CreateTopic AlterTopic ResizeTopic TruncateTopic CompactTopic DeleteTopic DeleteGroup DeleteCursors
			CreateQueue DeleteQueue RedriveQueue QueueEnds AlterQueue PauseQueue PurgeQueue ChangeJobs CheckCreateTopic CheckAlterTopic`,
		"operator": "ClusterStatus MovePartition DrainNode ForgetNode Backup CreateToken ListTokens RevokeToken",
	} {
		for call := range strings.FieldsSeq(calls) {
			allowed[call] = tokens
		}
	}
	for method := range reflect.TypeFor[*Guard]().Methods() {
		if method.Name == "CheckToken" || method.Name == "NewLookup" {
			continue
		}
		for _, secret := range []string{"", "revoked", "unrelated", "producer", "consumer", "owner", "operator"} {
			want := fault.Forbidden
			if secret == "" || secret == "revoked" {
				want = fault.Unauthenticated
			} else if strings.Contains(allowed[method.Name], secret) {
				want = 0
			}
			if got := refusalOf(WithToken(t.Context(), secret), g, method.Name); got != want {
				t.Errorf("%s with the token %q: got %v, want %v", method.Name, secret, got, want)
			}
		}
	}
}
