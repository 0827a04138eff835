package bookie

import (
	"sync/atomic"

	"github.com/quire-mq/quire/bookie/internal/journal"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

const MinSegmentSize = minSegmentSize

var ErrJoining = errJoining

// ID returns the id that the bookie's directory gives it.
func (s *Server) ID() string { return s.id }

// Journal returns the bookie's store.
func (s *Server) Journal() *journal.Journal { return s.journal }

// Service returns the bookie's handler, for calls that no client can make.
func (s *Server) Service() bookieapi.Bookie { return service{s} }

// Status returns what the next heartbeat would say.
func (s *Server) Status() *metaapi.Heartbeat { return s.member.status(nil) }

// Recorded returns the flag that each answered heartbeat sets.
func (s *Server) Recorded() *atomic.Bool { return &s.member.recorded }
