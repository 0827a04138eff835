package bench

// A measure is something that is measured of several subjects.
type measure struct {
	name, unit string
	// lower says that less is better.
	lower bool
}

func acknowledged(p payloads) measure {
	return measure{"Acknowledged, " + sizeName(int(p)), "/s", false}
}
func backlog(p payloads) measure {
	return measure{"A group reading a backlog, " + sizeName(int(p)), "/s", false}
}

var (
	worked       = measure{"A queue with an ack for each, 1 KiB", "/s", false}
	oneInFlight  = measure{"One in flight, p50", "ms", true}
	endToEndP50  = measure{"End to end at 5,000/s, p50", "ms", true}
	endToEndP99  = measure{"End to end at 5,000/s, p99", "ms", true}
	scattered    = measure{"Acknowledged, each to the next partition", "/s", false}
	creation     = measure{"Creating 10,000 partitions, or 1,000 streams", "s", true}
	idleCores    = measure{"Idle with 10,000 partitions", "cores", true}
	takeover     = measure{"10,000 partitions written to after their broker's death", "s", true}
	coldP99      = measure{"Ack at 5,000/s, p99", "ms", true}
	coldRead     = measure{"A group reading a cold backlog meanwhile", "/s", false}
	memory       = measure{"Most memory of any server", "MiB", true}
	bookieMemory = measure{"A bookie's memory after a restart", "MiB", true}
	restart      = measure{"A killed bookie's restart", "ms", true}
	seek         = measure{"A cold seek", "ms", true}
)

// The subjects that are conditions, not systems.
const (
	alone           = "alone"
	besideReader    = "beside a cold reader"
	fullLoad        = "full load"
	stalledConsumer = "a stalled consumer"
	stalledBookie   = "a stalled bookie"
)

// A target bounds a subject's figure, or its ratio to that of another.
type target struct {
	measure
	subject, other string
	bound          float64
}

func targets() []target {
	return []target{
		{acknowledged(kibibyte), quire, ceiling, 0.8},
		{acknowledged(kibibyte), quire, natsSynced, 4},
		{acknowledged(kibibyte), quire, natsUnsynced, 1.5},
		{acknowledged(100), quire, natsSynced, 10},
		{acknowledged(100), quire, natsUnsynced, 4},
		{oneInFlight, quire, ceiling, 1.5},
		{endToEndP50, quire, natsSynced, 0.25},
		{endToEndP99, quire, natsSynced, 0.25},
		{backlog(kibibyte), quire, natsSynced, 3},
		{backlog(100), quire, natsSynced, 8},
		{worked, quire, natsSynced, 2},
		{scattered, "1000 partitions", "4 partitions", 0.7},
		{creation, quire, natsUnsynced, 1},
		{idleCores, quire, "", 0.05},
		{takeover, quire, "", 5},
		{coldP99, besideReader, alone, 2},
		{memory, fullLoad, "", 256},
		{memory, stalledConsumer, "", 256},
		{memory, stalledBookie, "", 256},
		{bookieMemory, "10 GB", "1 GB", 1.5},
		{restart, "10 GB", "1 GB", 1.5},
		{seek, "10 GB", "1 GB", 1.5},
	}
}
