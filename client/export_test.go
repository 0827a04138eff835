package client

import "time"

// ShortenDefaultTimeout changes the 30 seconds of a new client whose Config has no Timeout.
func (c *Client) ShortenDefaultTimeout(timeout time.Duration) { c.conn.Timeout = timeout }

// ShortenProducerIdle changes how long a new client's producers keep an id that they do not use.
func (c *Client) ShortenProducerIdle(idle time.Duration) { c.conn.ProducerIdle = idle }

// ShortenReportDelay changes how long a new client's waits go unreported.
func (c *Client) ShortenReportDelay(delay time.Duration) { c.conn.ReportDelay = delay }

// HoldBackForever lifts the limit on how long a new client's producers hold back later batches for the sake of earlier
// unkeyed messages. A machine that stalls past the limit rightly leaves those messages in a partition that is down.
func (c *Client) HoldBackForever() { c.conn.MaxHoldBack = Forever }
