package broker

import "net/http"

// Console returns the broker's web console, to be served at the root of a port. It
// only reads, and takes the same tokens as the broker, so serve it over TLS if
// the broker has TLS.
func (s *Server) Console() http.Handler { return s.console }
