package meta

import (
	"slices"
	"strings"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
)

// Subject returns the path that names what a call changes, such as "group/billing/topic/orders". A part that is too
// long for a name is cut, so that receipts are bounded whatever a client sends.
func Subject(parts ...string) string {
	cut := make([]string, len(parts))
	for i, part := range parts {
		cut[i] = part[:min(len(part), limits.NameLength+1)]
	}
	return strings.Join(cut, "/")
}

// overlap reports whether two subjects are the same, or one is part of the other.
func overlap(a, b string) bool {
	if len(a) > len(b) {
		a, b = b, a
	}
	return strings.HasPrefix(b, a) && (len(a) == len(b) || b[len(a)] == '/')
}

// WrapInCall wraps a command in a call. A nil call, as at format 1, leaves the command as it is.
func WrapInCall(call *metaapi.Call, command *metaapi.Command) *metaapi.Command {
	if call == nil {
		return command
	}
	wrapped := *call
	wrapped.Command = command
	return &metaapi.Command{Call: &wrapped}
}

// CancelCall returns a command that overtakes every try of a call. It is for a call that is refused before it reaches
// the state machine, since an earlier try may still be on its way.
func CancelCall(call *metaapi.Call) *metaapi.Command {
	return &metaapi.Command{Call: &metaapi.Call{ID: ^call.ID, Index: call.Index, Subject: call.Subject}}
}

// ChangeIndex returns the index for a call that begins now, or 0 while the format has no calls.
func (s *State) ChangeIndex() int64 {
	if s.Format() < 2 {
		return 0
	}
	return max(s.lastReceipt().Index, Era(s.cluster.Sequence)<<EraShift, 1)
}

func (s *State) lastReceipt() *metaapi.Receipt {
	if len(s.receipts) == 0 {
		return &metaapi.Receipt{}
	}
	return s.receipts[len(s.receipts)-1]
}

// Receipts returns the receipts that are kept, oldest first. The slice must not be kept or modified.
func (s *State) Receipts() []*metaapi.Receipt { return s.receipts }

// ReceiptFloor returns the index of the last receipt to have been removed. If a call has a lower index and no receipt,
// nobody can tell whether it has been applied or overtaken.
func (s *State) ReceiptFloor() int64 { return s.lastReceipt().Floor }

// Receipt returns a call's receipt, or nil. The call may be nil.
func (s *State) Receipt(call *metaapi.Call) *metaapi.Receipt {
	if call == nil {
		return nil
	}
	for _, r := range slices.Backward(s.receipts) {
		if r.ID == call.ID && r.Subject == call.Subject { //mutant:receipt
			return r
		}
	}
	return nil
}

// ChangedSince reports whether a call has been accepted after an index, with a subject that overlaps the one given. A
// restore counts as a change of everything.
func (s *State) ChangedSince(index int64, subject string) bool {
	if now := s.ChangeIndex(); index > now || Era(index) < Era(now) {
		return true
	}
	for _, r := range slices.Backward(s.receipts) {
		if r.Index <= index {
			break
		}
		if r.Refusal == nil && overlap(r.Subject, subject) {
			return true
		}
	}
	return false
}

func (s *State) putReceipt(r *metaapi.Receipt) {
	for len(s.receipts) > 0 && s.receipts[0].Index <= r.Floor {
		s.receipts[0] = nil
		s.receipts = s.receipts[1:]
	}
	s.receipts = append(s.receipts, r)
}

// ForgottenCall is the refusal of a call whose index is below the ReceiptFloor.
func ForgottenCall() *metaapi.MetaError {
	return Refuse(metaapi.Code_CALL_FORGOTTEN,
		"the call began too many changes ago for the cluster to know whether it has been applied")
}
