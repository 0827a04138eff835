package metastore

import "github.com/quire-mq/quire/metastore/internal/consensus"

// SetSnapshotEvery changes the number of Raft entries between snapshots. Call it before any node starts.
func SetSnapshotEvery(entries uint64) { snapshotEvery = entries }

// ID returns the id that the node's directory gives it.
func (s *Server) ID() string { return s.id }

// Raft returns the node's member of the Raft group.
func (s *Server) Raft() *consensus.Node { return s.raft }

// Leads reports whether the node runs the controller.
func (s *Server) Leads() bool { return s.controller.Load() != nil }
