package mutants

const (
	dispatch   = "./broker/internal/queue/internal/dispatch"
	guarantees = "./integration/guarantees"
	kafka      = "./integration/kafka"
	machine    = "./metastore/internal/machine"
	partition  = "./broker/internal/partition"
	queues     = "./integration/queues"
	simulation = "./ledger/internal/quorum"
)

// Changes that more than one mutant makes.
var (
	shortFenceQuorum  = replace("fence-quorum", `\+ ?1$`, "")
	confirmUnsynced   = skip("sync-before-confirm")
	sureAfterReboot   = replace("reboot", `^return `, "return true || ")
	trustDiskAtStart  = skip("audit-at-start")
	forgetProducers   = replace("load-producers", `, err = .*`, " = dedup.NewTable(0)")
	ignoreLaterChange = never("overtaken")
	noStableOffset    = always("stable-offset")
)

const aborted = "metaapi.TransactionState_ABORTED"

// catalog lists the mutants. Those that are marked as the sample run in CI: a quick one for each part of the product.
var catalog = []mutant{
	{
		name:    "no generation check on a Kafka commit",
		changes: []change{replace("kafka-generation", `refusal != nil`, "false && refusal != nil")},
		catcher: test(kafka, "TestACommitIsFencedByItsGenerationAndMayGoBack"),
	},
	{
		name:    "a Kafka write in doubt is reported as not stored",
		changes: []change{skip("kafka-unknown")},
		catcher: test(kafka, "TestAWriteThatMayBeStoredTimesOutAndOneThatIsNotSaysSo"),
	},
	{
		name:    "a Kafka client is not told that a transaction has offsets pending",
		changes: []change{skip("kafka-unstable")},
		catcher: test(kafka, "TestOffsetsInATransactionAreUnstableUntilItEnds"),
	},
	{
		name:    "a Kafka group is not told its cursors, in trials",
		changes: []change{replace("kafka-cursors", `^(\w+), .*`, "$0; clear($1)")},
		catcher: trials("reset", "1-2", "a cursor went back"),
	},
	{
		name:    "no deduplication for Kafka producers, in trials",
		changes: []change{replace("kafka-producer", `, (\S+)\.MayReturn = .*`, "$0; if $1.MayReturn { $1.Producer = -1 }")},
		catcher: trials("delay,reset,slow-sync", "1-12", "duplicated"),
	},
	{
		name:    "no fence",
		changes: []change{replace("fence", `\)$`, " + 1<<40)")},
		catcher: test(guarantees, "TestDelayedAppendIsNotAcknowledgedPastTheRecoveredEnd"),
	},
	{
		name:    "fence quorum one short",
		changes: []change{shortFenceQuorum},
		catcher: test(guarantees, "TestRecoveryWaitsForTheOtherHolderWhenOneIsWiped"),
	},
	{
		name:    "fence quorum one short, in simulation",
		changes: []change{shortFenceQuorum},
		catcher: test(simulation, "TestNoScheduleLosesAnAcknowledgedEntryWithoutSayingSo"),
		sample:  true,
	},
	{
		name:    "acknowledge after stopping",
		changes: []change{skip("stop")},
		catcher: test(simulation, "TestNoScheduleLosesAnAcknowledgedEntryWithoutSayingSo"),
	},
	{
		name:    "confirm before sync",
		changes: []change{confirmUnsynced},
		catcher: test(guarantees, "TestNothingIsAcknowledgedBeforeItIsSynced"),
		sample:  true,
	},
	{
		name:    "confirm before sync, in trials",
		changes: []change{confirmUnsynced},
		catcher: trials("blackout", "1-4", "lost"),
	},
	{
		name:    "sure of buffered entries after a reboot",
		changes: []change{sureAfterReboot},
		catcher: test(guarantees, "TestPowerCutThatErasesABufferedLedgerIsAGapAndReusesNoOffset"),
	},
	{
		name:    "sure of buffered entries after a reboot, in trials",
		changes: []change{sureAfterReboot},
		catcher: trials("blackout", "1-8", "two values at one offset"),
	},
	{
		name:    "no sync at a fence",
		changes: []change{replace("sync-at-fence", `^return [\w.]+\((.*)\)$`, "return $1.last")},
		catcher: test(guarantees, "TestBufferedLedgerIsSyncedWhenItIsClosed"),
	},
	{
		name:    "a scrub that reports nothing, in trials",
		changes: []change{skip("scrub")},
		catcher: trials("flip-bits", "1-10", "damage went unnoticed"),
	},
	{
		name:    "retention keeps too little, in trials",
		changes: []change{replace("retention-size", `$`, "/2")},
		catcher: trials("reset", "1-2", "lost"),
	},
	{
		name:    "no copy before close",
		changes: []change{replace("copy-before-close", `:= (.*);`, ":= func() error { if false { return $1 }; return nil }();")},
		catcher: test(guarantees, "TestRecoveryCopiesAnEntryThatOneBookieHasBeforeServingIt"),
	},
	{
		name:    "no floor",
		changes: []change{never("floor")},
		catcher: test(guarantees, "TestOldOwnerIsRefusedAfterItsLedgerIsFencedAndDeleted"),
	},
	{
		name:    "unsure counted as sure",
		changes: []change{replace("unsure", `Unsure`, "Sure")},
		catcher: test(guarantees, "TestLossOfTheOnlyCopyIsAGapAndReusesNoOffset"),
	},
	{
		name:    "a crashed bookie's answer needs no confirmation",
		changes: []change{replace("crashed", `Crashed`, "Sure")},
		catcher: test(guarantees, "TestRecoveryAfterAPowerCutWaitsForTheSoundHolder"),
	},
	{
		name:    "a start trusts its disk",
		changes: []change{trustDiskAtStart},
		catcher: test(guarantees, "TestDiskPutBackWithinARunIsRepaired"),
	},
	{
		name:    "a start trusts its disk, in trials",
		changes: []change{trustDiskAtStart},
		catcher: trials("old-disk", "1-6", "missing copies"),
	},
	{
		name:    "a restore ends a ledger at its longest copy",
		changes: []change{replace("restored-end", `^return (.*), nil$`, "return max($1, 1<<62), nil")},
		catcher: test(guarantees, "TestRestoreDoesNotReviveARefusedWriteAtAnOffsetThatWasSeen"),
	},
	{
		name:    "no offset limit after doubt",
		changes: []change{skip("offset-limit")},
		catcher: test(guarantees, "TestLedgerRecoveredInDoubtChangesNoOffsetOfTheNext"),
	},
	{
		name:    "any tombstone deletes any copy",
		changes: []change{always("tombstone-stamp")},
		catcher: test("./bookie/internal/journal", "Tombstone"),
		sample:  true,
	},
	{
		name:    "a copy is dropped before its successor is whole",
		changes: []change{never("failed-copy")},
		catcher: test("./metastore/internal/repair", "TestNoScheduleDropsANeededCopyOrLeaksOne"),
		sample:  true,
	},
	{
		name:    "a lost tombstone goes unnoticed",
		changes: []change{skip("lost-tombstone")},
		catcher: test("./bookie/internal/journal", "TestADiskThatIsOlderThanItsRecordedRunReportsEveryLedger"),
	},
	{
		name:    "no deduplication after takeover",
		changes: []change{forgetProducers},
		catcher: test(guarantees, "TestRetryAfterTheOwnerDiesBeforeAnsweringGetsTheFirstOffset"),
	},
	{
		name:    "no deduplication after takeover, in trials",
		changes: []change{forgetProducers},
		// Producers are told of a loss that did not happen.
		catcher: trials("orphan,kill", "1-4", "gap"),
	},
	{
		name:    "a handover forgets a commit, in trials",
		changes: []change{replace("release", `^(\w+)\..*`, "$0; $1.Offset /= 2")},
		catcher: trials("reset", "1-2", "a cursor went back"),
	},
	{
		name:    "a late call undoes a later one",
		changes: []change{ignoreLaterChange},
		catcher: test(guarantees, "TestALateCallUndoesNoLaterOne"),
	},
	{
		name:    "a late call undoes a later one, in trials",
		changes: []change{ignoreLaterChange, never("receipt")},
		catcher: trials("late-calls", "1-2", "a confirmed change did not hold"),
	},
	{
		name:    "a retry is applied again",
		changes: []change{never("receipt")},
		catcher: test(guarantees, "TestARetryGetsTheFirstResult"),
	},
	{
		name:    "no grant check on commit",
		changes: []change{never("grant")},
		catcher: test(guarantees, "TestGroupOutlivesKilledAndFrozenMembersAndCoordinators"),
	},
	{
		name:    "a group passes a cut at once",
		changes: []change{never("cut")},
		catcher: test(guarantees, "TestKeysStayInOrderThroughResizesAndABrokersDeath"),
	},
	{
		name:    "a queue accepts a late ack",
		changes: []change{replace("lease-number", ` \|\| ([^|]*) \{$`, " || false && $1 {")},
		catcher: test(queues, "TestALateAckCannotReleaseANewerLease"),
		sample:  true,
	},
	{
		name:    "a queue writes a dead letter without its condition",
		changes: []change{skip("conditional-letter")},
		catcher: test(queues, "TestADeposedCoordinatorsLateDeadLetterIsRefused"),
	},
	{
		name:    "a queue confirms an ack before it is recorded, in trials",
		changes: []change{replace("record-ack", `^return (\w+), .*`, "if false { $0 }; return $1, nil")},
		catcher: trials("orphan,kill", "1-6", "a confirmed ack did not hold"),
	},
	{
		name:    "a queue ignores the order of a key, in trials",
		changes: []change{replace("key-order", `:= `, ":= false && ")},
		catcher: trials("reset", "1", "a key was worked out of order"),
	},
	{
		name:    "an operator's change does not fence the coordinator",
		changes: []change{never("queue-revision")},
		catcher: test(machine, "TestAnOperatorsChangeFencesTheCoordinator"),
	},
	{
		name:    "a purge drops a parked key's later messages",
		changes: []change{replace("purge-parked", `:= `, ":= false && ")},
		catcher: test(queues, "TestAPurgeDropsAllButDeadLettersAndLaterMessages"),
	},
	{
		name:    "a discarded job's key goes on beside its handler",
		changes: []change{replace("discarded-lease", `^return `, "return false && ")},
		catcher: test(queues, "TestADiscardedJobsKeyWaitsUntilItsHandlerHasReturned"),
	},
	{
		name:    "a discarded job's letter can be redriven",
		changes: []change{skip("discarded-letter")},
		catcher: test(dispatch, "TestADispatcherKeepsItsRulesAndDrains"),
	},
	{
		name:    "a late purge drops later messages",
		changes: []change{skip("purge-ends")},
		catcher: test(queues, "TestAPurgeDropsAllButDeadLettersAndLaterMessages"),
	},
	{
		name:    "a scan passes the followers of a key that took no part in it",
		changes: []change{replace("scan-searched", ` && .*`, "")},
		catcher: test(dispatch, "TestADispatcherKeepsItsRulesAndDrains"),
	},
	{
		name:    "a parked key's head is not recorded",
		changes: []change{skip("parked-head")},
		catcher: test(dispatch, "TestAParkedKeysHeadComesFirstAfterAFailoverThoughItWasNeverLeased"),
	},
	{
		name:    "a parked key's backlogs are taken in any order",
		changes: []change{replace("parked-layout", `return `, "return false && ")},
		catcher: test(dispatch, "TestAParkedKeyKeepsItsOrderThroughResizes"),
	},
	{
		name:    "a queue gives up an attempt early, in trials",
		changes: []change{replace("attempts", ` >= `, "+1 >= ")},
		catcher: trials("reset", "1", "dead-lettered without cause"),
	},
	{
		name:    "retention goes by the owner's clock, in trials",
		changes: []change{replace("cluster-time", `:= (\w+)\.\w+\(\w+\)`, ":= $1.wall()")},
		catcher: trials("wrong-clock", "1-6", "lost"),
	},
	{
		name:    "offsets do not jump at a restore, in trials",
		changes: []change{replace("era-offsets", `^(.*), .* = (\w+), \w+$`, "$1 = $2")},
		catcher: trials("restore", "1-2", "two values at one offset"),
	},
	{
		name:    "compaction drops a key's last value, in trials",
		changes: []change{replace("last-value", `$`, " + 1")},
		catcher: trials("reset", "1", "lost"),
	},
	{
		name:    "compaction drops a tombstone at once",
		changes: []change{replace("tombstone-retention", ` && .*`, "")},
		catcher: test(guarantees, "TestATombstoneIsKeptForItsRetentionFromWhenItsKeyWasCompacted"),
	},
	{
		name:    "compaction rewrites the newest ledgers first",
		changes: []change{skip("oldest-first")},
		catcher: test(partition, "TestAPassRewritesTheOldestLedgersFirst"),
	},
	{
		name:    "an output that is not acknowledged counts as written",
		changes: []change{never("output-acked")},
		catcher: test(guarantees, "TestAnOutputThatIsAbandonedIsDeletedAndItsInputsStay"),
	},
	{
		name:    "an output replaces its inputs without a quorum",
		changes: []change{never("output-quorum")},
		catcher: test(machine, "TestAnOutputReplacesNothingUnlessAQuorumSurelyHoldsIt"),
	},
	{
		name:    "an output outlasts its epoch",
		changes: []change{skip("abandoned-output")},
		catcher: test(machine, "TestAnOutputIsDeletedByTheNextOutputOrEpoch"),
	},
	{
		name:    "a restore adopts no rewritten ledger",
		changes: []change{skip("adopt")},
		catcher: test(guarantees, "TestARestoreFindsWhatWasCompactedSinceTheBackup"),
	},
	{
		name:    "a partition forgets its aborts, in trials",
		changes: []change{skip("aborted-range")},
		catcher: trials("reset", "1", "an aborted read"),
	},
	{
		name:    "readers get messages that are undecided, in trials",
		changes: []change{noStableOffset, replace("read-committed", `== (\w+)\.\w+$`, "!= $1.Aborted")},
		catcher: trials("reset", "1", "an undecided read"),
	},
	{
		name:    "readers pass over an open transaction, in trials",
		changes: []change{noStableOffset},
		catcher: trials("reset", "1", "a torn transaction"),
	},
	{
		name:    "a commit misses a partition, in trials",
		changes: []change{replace("participants-outcome", `^(\w+)\..*`, "$0; if $1.Partition == 1 { $1.State = "+aborted+" }")},
		catcher: trials("reset", "1", "a torn transaction"),
	},
	{
		name:    "a commit reaches no partition, in trials",
		changes: []change{replace("participants-outcome", `= \w+$`, "= "+aborted)},
		catcher: trials("reset", "1", "a lost transaction"),
	},
	{
		name:    "a transaction does not move its cursors, in trials",
		changes: []change{replace("transaction-cursors", `return `, "return false && ")},
		catcher: trials("reset", "1-2", "copied twice"),
	},
	{
		name:    "a Kafka transaction does not move its cursors, in trials",
		changes: []change{skip("pending-offsets")},
		catcher: trials("reset", "1-2", "copied twice"),
	},
	{
		name:    "an abandoned transaction stays open, in trials",
		changes: []change{skip("expire-transaction")},
		catcher: trials("reset", "1", "a stuck stable offset"),
	},
	{
		name:    "a replaced producer is not fenced, in trials",
		changes: []change{skip("fence-transactor")},
		catcher: trials("reset", "1-2", "a replaced producer committed"),
	},
	{
		name:    "a transaction gets no marker, in trials",
		changes: []change{skip("send-marker")},
		catcher: trials("reset", "1", "gap"),
	},
	{
		name:    "a late end ends a later transaction",
		changes: []change{never("late-end")},
		catcher: test(machine, "TestALateEndNeverEndsALaterTransaction"),
	},
	{
		name:    "an old Kafka client's late end ends a later transaction",
		changes: []change{never("late-kafka-end")},
		catcher: test(machine, "TestTheTransactionsOfAClientThatKeepsItsEpochStayApart"),
	},
	{
		name:    "an old Kafka client's transactions overlap in a partition",
		changes: []change{never("marker-pending")},
		catcher: test(machine, "TestTheTransactionsOfAClientThatKeepsItsEpochStayApart"),
	},
	{
		name:    "a batch is stored after its transaction's end",
		changes: []change{never("admit-open")},
		catcher: test(guarantees, "TestABatchThatIsHeldUpPastItsTransactionsEndIsNotStored"),
	},
	{
		name:    "compaction keeps aborted messages",
		changes: []change{never("rewrite-aborted")},
		catcher: test(guarantees, "TestCompactionDropsAbortedValuesAndWaitsForOpenOnes"),
	},
}
