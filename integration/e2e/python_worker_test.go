//go:build python

package e2e

import "testing"

// The handler's clock is a second job, whose lease nobody extends. It runs until that has expired twice.
func TestPythonWorkerExtendsItsLease(t *testing.T) {
	run, c := python(t), quire.NewAllInOne(t).Start()
	p := newQueue(t, c, "--lease", "2s", "--backoff", "1ms")
	p.produce("slow\nclock\n").Output()
	got := run("-c", `
import argparse, sys, threading
from quire.ttypes import *
import example, worker

queue = sys.argv.pop()
args = example.parse_arguments(argparse.ArgumentParser())
stopping = threading.Event()

def outlast_the_lease(_):
    stopping.set()
    with example.Connection(args) as broker:
        attempts = {}
        while max(attempts.values(), default=0) < 3:
            for job in broker.lease(LeaseRequest(queue=queue, worker="idler", wait_ms=1000)).jobs:
                attempts[job.message.value] = job.attempt
        print(attempts)

example.run_or_exit(args, lambda broker: worker.work(broker, queue, outlast_the_lease, stopping))
`, "--broker="+c.Brokers[0].Addr, p.name).Run()
	wantText(t, got.Stderr, "")
	wantText(t, got.Stdout, "{b'clock': 3}\n")
}
