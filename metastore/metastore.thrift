/*
 * The cluster's metadata, the commands that change it, and the calls that carry
 * both. This protocol is internal to a cluster. Commands are stored in the Raft
 * log and records in its snapshots, so a field's number is never reused.
 *
 * A field's number tells the cluster format that added it: format 2 has 200 to
 * 299, format 3 will have 300 to 399, and those below 200 are of format 1. The
 * state machine drops the fields of a later format than the cluster's, and the
 * leader refuses its commands, so replicas of two releases stay equal.
 *
 * Topic ids, ledger ids, epochs and stamps are all issued from one sequence, so
 * each is unique and later ones are greater. The bits of such a number from the
 * 50th up are its era.
 */

namespace go metaapi

enum Code {
  /** Ask the leader. A command may or may not have been applied. */
  NOT_LEADER = 1,
  /** The caller belongs to another cluster. */
  WRONG_CLUSTER = 2,
  INVALID = 3,
  /** The partition or group has a later epoch than the command names, or it has been deleted. */
  STALE_EPOCH = 4,
  TOPIC_EXISTS = 5,
  NOT_ENOUGH_BOOKIES = 6,
  /** The node may not be part of the cluster, for the reason in the message. */
  REJECTED = 7,
  /** The partition is not held under that grant. */
  STALE_GRANT = 8,
  GROUP_IN_USE = 9,
  TOKEN_EXISTS = 10,
  QUEUE_EXISTS = 11,
  /** The call's subject has been changed since its index. No try with that index has been applied, or will be. */
  CALL_OVERTAKEN = 200,
  /** The call's index is older than the receipts, so nobody can tell whether it has been applied. */
  CALL_FORGOTTEN = 201,
  /** The command would take the cluster past one of its limits. */
  OVER_CAPACITY = 202,
  /** These fence the commit of a Kafka client. */
  UNKNOWN_MEMBER = 210,
  OLD_GENERATION = 211,
  FENCED_INSTANCE = 212,
  /** Another producer has taken the transactional id. */
  PRODUCER_FENCED = 220,
  /** The producer has no open transaction at that epoch. */
  TRANSACTION_ENDED = 221,
  /** The transactional id, or the outcome of that transaction, is no longer known. */
  TRANSACTOR_NOT_FOUND = 222,
  /** A partition has yet to store the marker of the producer's last transaction, which had the same epoch. */
  MARKER_PENDING = 223,
  /** The open transaction began after the caller's connection did. */
  LATER_TRANSACTION = 224,
}

exception MetaError {
  1: Code code
  2: string message
  /** With NOT_LEADER, the leader's address if it is known. */
  3: string leader
}

// Records. Once published, a record is never modified, only replaced.

/** Entries or ids from `first` up to, not including, `limit`. */
struct Range {
  1: i64 first
  2: i64 limit
}

struct Cluster {
  1: string id
  /** The last number issued from the sequence. */
  2: i64 sequence
  /** The last producer id leased to a broker. */
  3: i64 producers
  /** The ids of the disks that have been forgotten, which may not come back. */
  4: list<string> forgotten
  /** The metadata has come from a backup, and no number is issued until its new era begins. */
  5: bool restoring
  /** A random id for each restore, and empty before any. It keeps out metastore nodes from before the restore. */
  6: string restore_id
  /** The ranges of numbers that may have been issued between a backup and its restore. */
  7: list<Range> abandoned
  /** Every node supports this format, and an older one is refused. Unset, it is 1. */
  200: i32 format
}

enum Role {
  BROKER = 1,
  BOOKIE = 2,
  METASTORE = 3,
}

struct Node {
  /** A random id. A broker's identifies its process, and a bookie's or a metastore node's identifies its disk. */
  1: string id
  2: Role role
  3: string address
  /** The release that the node runs, and the newest format that it understands. */
  4: string version
  5: i32 format
  /** Whether the controller considers the node alive. */
  6: bool live
  /** The node is shutting down, and is given nothing new. */
  7: bool leaving
  /** A metastore node's name, as its operator gave it. */
  8: string name
  9: string rack
  /** A bookie's run. It never goes back. */
  10: i64 run
  /** Why a bookie takes no appends; empty if it does. */
  11: string read_only
  /** A bookie may have lost anything that it was given before this run. It is 0 if the bookie has never lost data. */
  12: i64 sure_since
  /** An operator is emptying the node. The metastore sets this and `live`, and ignores them in a heartbeat. */
  13: bool draining
  /** A broker has yet to be given its share of partitions, or a bookie of old ledgers. The metastore sets this. */
  14: bool rebalancing
  /** The size of a bookie's segments. It frees space a whole segment at a time. */
  15: i64 segment_bytes
  /** Why a bookie has taken itself out of service until it is restarted. It is then not live. */
  16: string offline
  /** The address that a broker gives Kafka clients. */
  200: optional string kafka_address = ""
  /** The metastore sets this, from 1. It is the same for brokers that have the same `kafka_address`. */
  201: optional i32 kafka_id = 0
}

struct Topic {
  1: i64 id
  2: string name
  /** How many partitions take writes. */
  3: i32 partitions
  4: i32 layout
  5: i32 replicas
  6: i32 quorum
  7: i32 max_message_bytes
  /** A random number from the command that created the topic. It tells a retry from another client's command. */
  8: i64 nonce
  /** How long messages are kept, and how many bytes of each partition. 0 is no limit. */
  9: i64 retention_ms
  10: i64 retention_bytes
  /** The most partitions that the topic has ever had. Those that a resize has removed keep their records. */
  11: i32 width
  /** Its ledgers are buffered, and synced after so many messages, bytes or milliseconds. 0 is no limit. */
  12: bool buffered
  13: i64 sync_count
  14: i64 sync_bytes
  15: i64 sync_interval_ms
  /** A Kafka client has written or read it. */
  200: optional bool used_by_kafka = false
  /** Only each key's last message is kept. The interval is set only with this. */
  201: optional bool compact = false
  202: optional i64 compact_interval_ms = 0
  203: optional i64 tombstone_retention_ms = 0
}

/** The offset from which a partition's messages are of a layout, or a later one. */
struct Cut {
  1: i32 layout
  2: i64 offset
}

/** Null values below an offset had no earlier value of their keys left at a time, from which their retention counts. */
struct TombstoneHorizon {
  1: i64 offset
  2: i64 time
}

/** How far a partition's ledgers have been rewritten, and are to be. */
struct Cleaning {
  /** The ledger most recently opened to replace others, even if it has since been removed. */
  1: i64 last_output
  /** An operator has truncated the partition up to here, so no ledger is to keep an earlier message. */
  2: i64 truncated_to
  /** No key has two messages below `compacted_to`. An operator has asked for that up to `wanted_to`. */
  3: i64 compacted_to
  4: i64 wanted_to
  /** When the last compaction of all closed ledgers ended, in cluster time. */
  5: i64 compacted_at
  /** In order. Each goes once its null values have been removed. */
  6: list<TombstoneHorizon> horizons
}

struct Partition {
  1: i64 topic
  2: i32 id
  /** A broker's id, or empty. */
  3: string owner
  4: i64 epoch
  /** The broker that the owner has been asked to hand the partition over to, or empty. */
  5: string next_owner
  /** Offsets below this have been trimmed. */
  6: i64 start_offset
  /** The greatest end of any closed ledger, or offset limit of any doubtful one. */
  7: i64 next_offset
  /** The ledger most recently opened, even if it has since been trimmed. */
  8: i64 last_ledger
  /** The layout of its new ledgers. It is one behind the topic's until it has been cut. */
  9: i32 layout
  /** The cuts in order of offset. One is dropped once no message below it is retained. */
  10: list<Cut> cuts
  /** Unset until the partition is first truncated or compacted. */
  200: optional Cleaning cleaning
}

enum LedgerState {
  OPEN = 1,
  RECOVERING = 2,
  CLOSED = 3,
}

struct Member {
  1: string bookie
  2: i64 run
}

/** A bookie that holds, or may hold, some of a ledger. */
struct Copy {
  1: string bookie
  /**
   * Issued when the copy was recorded, or last found damaged. For a member of the write set it starts as the ledger's
   * id.
   */
  2: i64 stamp
  /** It holds every entry of the closed ledger that is not lost. */
  3: bool whole
}

/** What a closed ledger holds. */
struct Extent {
  1: i64 length
  2: i64 bytes
  /** Offsets from `first_offset` up to, not including, `end_offset`. */
  3: i64 first_offset
  4: i64 end_offset
  /** The append time of the last entry. */
  5: i64 last_time
  /** Recovery could not rule out that acknowledged entries lay past `length`. */
  6: bool doubtful
  /** The append time of the first message. */
  7: i64 first_time
  /** The greatest of its messages' own timestamps, and at least 1. It is 0 for a ledger that was closed at format 1. */
  200: optional i64 max_timestamp = 0
  /** How many of its offsets have had their messages removed by compaction, and how many of those are at its end. */
  201: optional i64 removed = 0
  202: optional i64 removed_at_end = 0
}

/**
 * A partition's chain is its closed rewritten ledgers in order of offset, and then the others in order of id. Offsets
 * that none of them holds are a gap.
 */
struct Ledger {
  1: i64 id
  2: i64 topic
  3: i32 partition
  4: LedgerState state
  5: list<Member> write_set
  6: i32 quorum
  7: i32 layout
  /** No message in the ledger has this offset or a greater one. */
  8: i64 offset_limit
  9: list<Copy> copies
  /** Set once closed. */
  10: optional Extent extent
  /** The entries of a closed ledger that every holder has lost. The ranges are in order, and none adjoins another. */
  11: list<Range> lost
  /** The controller asks the owner to roll this open ledger, so that it can be repaired. */
  12: bool roll
  /** Its entries may be confirmed before they are synced. A whole copy is synced all the same. */
  13: bool buffered
  /** It has what was kept of other ledgers. Until it replaces them it is an output, and is not in the chain. */
  200: optional bool rewritten = false
}

/** Some of a snapshot's ledgers, in the form that internal/meta/packing.go describes. Only a full update has these. */
struct PackedLedgers {
  /** The bookies that the ledgers name by index. The list is the same throughout a snapshot. */
  1: list<string> bookies
  2: list<binary> ledgers
}

/** An order to a bookie to delete its copy of a ledger, if that is older than `stamp`. */
struct Tombstone {
  1: string bookie
  2: i64 ledger
  3: i64 stamp
}

/** What a coordinator needs to take over a member that is a Kafka client. */
struct KafkaMember {
  /** Empty unless the member is static. */
  1: string instance
  2: string client_id
  3: string client_host
  4: i32 rebalance_ms
  /** What the member told the leader for the group's protocol, and what the leader answered. */
  5: binary metadata
  6: binary assignment
}

/** The last generation that Kafka clients have completed in a group. */
struct KafkaGeneration {
  1: i32 generation
  2: string protocol_type
  3: string protocol
}

struct GroupMember {
  1: string id
  /** Identifies the process that has the id now. */
  2: i64 incarnation
  /** The ids of the topics that it subscribes to, in order. Some may have been deleted. */
  3: list<i64> topics
  4: i32 session_ms
  /** The member makes the group's plans while it is the leader. */
  5: bool plans
  /** Either all of a group's members have this, or none. */
  200: optional KafkaMember kafka
}

struct Group {
  1: i64 id
  2: string name
  /** A broker's id, or empty. */
  3: string coordinator
  4: i64 epoch
  /** The members, oldest first. The first is the leader. */
  5: list<GroupMember> members
  /** `generation` is issued at each change of members and each plan. The plan is current if `planned` equals it. */
  6: i64 generation
  7: i64 planned
  /** While the group has no members, the topics of its last member. It is empty if those are not known. */
  200: list<i64> last_topics
  201: optional KafkaGeneration kafka
}

/** Adds a member to the end of a group, or removes one, without repeating the others. */
struct MemberChange {
  1: i64 group
  2: i64 generation
  3: optional GroupMember joined
  4: optional string left
}

/** A group's place in a partition, and who may move it. */
struct Cursor {
  1: i64 group
  2: i64 topic
  3: i32 partition
  /** The next offset to handle, or -1. */
  4: i64 offset
  /** The member that the plan gives the partition to, and the one that holds it. Either may be empty. */
  5: string planned_member
  6: string holder
  /** The number of the holder's grant, and that of the last to be released. */
  7: i64 grant
  8: i64 released_grant
  /** The number issued at the last seek, or commit by a Kafka client. */
  9: i64 last_seek
  /** When the cursor was last committed, in cluster time. It is only for display. */
  10: i64 time
  /** How many offsets it has passed over as gaps since the last seek. */
  200: i64 skipped
  /** The partition's start when the cursor was made. Until there is an offset, gaps count from here. */
  201: optional i64 origin
  /** The text that a Kafka client has committed with the offset. */
  202: optional string metadata = ""
}

struct OffsetCommit {
  1: i64 topic
  2: i32 partition
  3: i64 offset
  4: string metadata
  /** As in Commit. */
  5: list<Range> lost
}

/** A producer id with one of its epochs. They are ordered by id, and then by epoch. */
struct ProducerEpoch {
  1: i64 producer
  2: i16 epoch
}

enum TransactionState {
  OPEN = 1,
  COMMITTED = 2,
  ABORTED = 3,
}

/** A Kafka client's offsets, which become a group's cursors if its transaction commits. */
struct PendingOffset {
  1: i64 group
  2: OffsetCommit commit
  /** The sequence when it was added. A cursor that has been set since then stays as it is. */
  3: i64 after
}

/** A transactional id, with the producer that has it and that producer's open transaction. */
struct Transactor {
  1: string name
  /** The epoch that may write now, and the first that its producer was given. Any before that one is fenced. */
  2: ProducerEpoch current
  3: ProducerEpoch first
  /** A random number from the command that gave out `first`. It tells a retry from another producer's command. */
  4: i64 nonce
  5: i32 timeout_ms
  /** Issued when the latest transaction began. It is `taken` if none has begun since. */
  6: i64 number
  7: bool open
  /** When the open transaction began, in cluster time. It is only for display. */
  8: i64 time
  9: list<PendingOffset> offsets
  /** The epoch of the last transaction to end, and whether it committed. */
  10: ProducerEpoch ended
  11: bool committed
  /** No transaction of a later epoch than this has committed. */
  12: ProducerEpoch last_commit
  /** Issued when `first` was given out. */
  13: i64 taken
}

/** A partition that is in a transaction. It is removed once the partition has stored the transaction's marker. */
struct Participant {
  1: i64 topic
  2: i32 partition
  3: ProducerEpoch writer
  /** The transactor's name, and its `number` for this transaction. */
  4: string transactor
  5: i64 number
  6: TransactionState state
}

/** What the bearer of a secret may do. A token is never removed, so that a revoked hash stays revoked. */
struct Token {
  /** The SHA-256 of the secret, in hexadecimal. */
  1: string hash
  2: i64 id
  /** Unique among those not revoked. */
  3: string name
  /** Prefixes of the names of topics and groups. */
  4: list<string> produce
  5: list<string> consume
  6: list<string> admin
  /** Bytes a second at each broker. 0 is no limit. */
  7: i64 produce_rate
  8: i64 consume_rate
  /** A revoked token has only a hash if it was made after the backup that the metadata comes from. */
  9: bool revoked
  /** Exact names. They have fields of their own so that no node of format 1 takes them for prefixes. */
  200: list<string> produce_names
  201: list<string> consume_names
  202: list<string> admin_names
}

/** A durable subscription to a topic. The owner of the topic's partition 0 coordinates it. */
struct Queue {
  1: i64 id
  2: string name
  3: i64 topic
  4: bool ordered
  5: i64 lease_ms
  6: i32 max_attempts
  7: i64 backoff_ms
  8: i64 max_backoff_ms
  /** The topic whose partition 0 takes the dead letters. */
  9: i64 dead_letter
  /** A random number from the command that created the queue. It tells a retry from another client's command. */
  10: i64 nonce
  /** The dead letters below this offset have been redriven, or were there before the queue. */
  11: i64 redriven
  /** The epoch and sequence of the last AdvanceQueue. */
  12: i64 epoch
  13: i64 sequence
  /** How many offsets it has passed over as gaps. */
  14: i64 skipped
  /** Each dead letter below this offset is of a message that is done. */
  200: i64 letters_checked
  /**
   * Rises with each change that an operator makes to the settings or the jobs. That fences the coordinator as a new
   * epoch does, and it starts again from the metadata. It is 0 only at format 1.
   */
  201: optional i64 revision = 0
  /** How long a job may run. 0 is no limit. */
  202: optional i64 job_timeout_ms = 0
  203: optional bool paused = false
  /** Untried messages of an ordered queue that are to be dropped when their turn comes. */
  204: list<JobPlace> discarded
}

/** Where a queue has a job: in a partition of its topic or, with source -1, in its dead-letter topic. */
struct JobPlace {
  1: i32 source
  2: i64 offset
  /** For a message of an ordered queue that has not been tried: the hash of its key. */
  3: i64 key
}

enum SpanState {
  /** The messages have never been tried. In a change, such a span erases whatever was there. */
  UNTRIED = 0,
  /** The messages wait until they are due. One that has yet to fail is due at once. */
  RETRYING = 1,
  LEASED = 2,
  /** The messages are to be written to the dead-letter topic. */
  DEAD_LETTERING = 3,
  /** The messages are acked, dead-lettered, discarded or in a gap, or else they wait behind a PARKED one. */
  DONE = 4,
  /** The message waits behind its key, and so does every later one of that key in the partition. From format 2. */
  PARKED = 5,
  /** The dead letters have been redriven one by one, and are untried. From format 2. */
  REDRIVEN = 6,
}

/** A span in the form of format 1. internal/meta/spans.go has the whole of it. */
struct Span {
  1: i64 first
  2: i64 limit
  3: SpanState state
  /** How many attempts have failed, and why the last did. */
  4: i32 failures
  5: string reason
  /** With LEASED, the lease's number. */
  6: i64 lease
  /** With RETRYING, when the next attempt is due, in cluster time. */
  7: i64 due
  /** The next attempt is to be its worker's only job. */
  8: bool alone
}

/**
 * A queue's place in a partition. Its place in its dead-letter topic has partition -1. As a change, its spans are
 * laid over those that are there.
 */
struct QueueCursor {
  1: i64 queue
  2: i32 partition
  /** Every offset below this is done. It moves past a span that is done, and never back. */
  3: i64 offset
  /** The spans in order of offset, at format 1. Offsets that none of them covers are untried. */
  4: list<Span> spans
  /** The spans from format 2 on, in the blocks that internal/meta/spanblock.go describes. */
  200: list<binary> blocks
}

/** Receipts for the latest settlements that a queue has applied, oldest first. As a change, it adds to those there. */
struct QueueReceipts {
  1: i64 queue
  /** Records of one size, which internal/meta/queues.go describes. */
  2: binary packed
  /** How many of the latest records are kept. */
  3: i32 keep
}

/** All of a group's cursors in one topic. */
struct TopicCursors {
  1: i64 group
  2: i64 topic
}

/** The outcome of a Call. Only the latest receipts are kept. */
struct Receipt {
  /** One more than the previous receipt's index, or than the first number of its era. */
  1: i64 index
  /** The receipts up to this index are removed when this one is put. */
  2: i64 floor
  /** The call's id and subject. */
  3: i64 id
  4: string subject
  /** The command's outcome. */
  5: i64 value
  6: optional MetaError refusal
  /** The topic as the command left it, or the node as the command found it. */
  7: optional Topic topic
  8: optional Node node
}

/**
 * One record put or removed. Removing a topic removes its partitions and cursors,
 * and its ledgers and queues go first. Removing a group or queue removes its cursors.
 */
union Change {
  1: Cluster cluster
  2: Node node
  3: Topic topic
  4: Partition partition
  5: Ledger ledger
  6: Tombstone tombstone
  7: string removed_node
  8: i64 removed_topic
  9: i64 removed_ledger
  10: Tombstone removed_tombstone
  11: Group group
  12: Cursor cursor
  13: i64 removed_group
  14: Token token
  15: Queue queue
  16: QueueCursor queue_cursor
  17: i64 removed_queue
  200: TopicCursors removed_cursors
  210: Receipt receipt
  211: QueueReceipts queue_receipts
  212: PackedLedgers packed_ledgers
  213: MemberChange member_change
  220: Transactor transactor
  221: string removed_transactor
  222: Participant participant
  223: Participant removed_participant
}

/** Brings a copy of the metadata up to `version`. */
struct Update {
  /** Grows with every Raft entry that changes something. It has the era in its high bits. */
  1: i64 version
  /** The changes start from nothing, not from the version that the caller had. */
  2: bool full
  3: list<Change> changes
  /** From format 2 on, a full update comes in pages. Only the first has `full`, and all but the last have `more`. */
  200: optional bool more = false
  /** In an answer that has `more`, the token for `nextPage`. */
  201: optional i64 token = 0
}

// Commands. Each is atomic, and safe to repeat when its outcome is unknown.

/** A partition as its owner knows it. A command is refused if the epoch has moved on. */
struct Claim {
  1: i64 topic
  2: i32 partition
  3: i64 epoch
}

/** Creates a topic whose partitions have no owners. The id and layout given are ignored. Result: the topic's id. */
struct CreateTopic {
  1: Topic topic
}

/** Removes a topic, if it is there, with its queues, and leaves a tombstone for every copy of its ledgers. */
struct DeleteTopic {
  1: i64 topic
}

/**
 * Starts a new epoch under `owner`, clears the next owner and marks the partition's open ledgers recovering. If
 * `owner` is not a live broker that is staying, the partition is left without one. An owner that is in doubt about
 * its writes assigns the partition to itself.
 */
struct Assign {
  1: Claim claim
  2: string owner
}

/**
 * Adds a ledger to the chain, with the topic's quorum and durability and the partition's layout.
 * If the partition's last ledger is no longer `after`, this is a repeat and changes
 * nothing. Result: the partition's last ledger.
 */
struct OpenLedger {
  1: Claim claim
  2: i64 after
  3: i64 offset_limit
  /** Bookies that have just failed the caller, to be used only if the quorum needs them. */
  4: list<Member> avoid
  /**
   * The leader fills this in. Members that are draining or forgotten when the command is applied are left out. If the
   * rest are short of the quorum, the command is refused.
   */
  5: list<Member> write_set
  /** Opens an output instead, and removes any earlier one. `after` is then the partition's `last_output`. */
  200: optional bool output = false
}

/** Closes an output, and puts it in the place of some neighbouring ledgers. Those that are already gone are ignored. */
struct ReplaceLedgers {
  1: Claim claim
  2: i64 output
  3: Extent extent
  /** As in CloseLedger. */
  4: list<string> holders
  5: list<i64> inputs
  /** The output's entries that stand for lost ones of the inputs. */
  6: list<Range> lost
  /** Compaction has removed no message from this offset on. It is refused if a queue may need an earlier one. */
  7: i64 removed_below
}

/** The last entry of a rewritten ledger has the ledger's record, and the start that its partition had. */
struct Seal {
  1: Ledger ledger
  2: i64 start_offset
}

/**
 * After a restore, adds to a chain a rewritten ledger that the backup did not know, in the place of the ledgers that it
 * replaced. Nothing changes if a later one has any of its offsets.
 */
struct AdoptLedger {
  1: Claim claim
  /** Its ledger's copies name the bookies that were seen to hold the seal. */
  2: Seal seal
}

/** Records a pass of compaction, once it has replaced all the ledgers that it had to. */
struct EndCompaction {
  1: Claim claim
  2: i64 compacted_to
  /** It has removed the null values below this offset. */
  3: i64 expired_to
  /** It is the first pass to have covered some null value. */
  4: bool has_tombstones
  /** It has stopped short, because its table of keys was full. */
  5: bool partial
  6: i64 time
}

struct PartitionOffset {
  1: i32 partition
  2: i64 offset
}

/** Some offsets in a topic. The caller has checked that none is past its partition's end. */
struct TopicOffsets {
  1: i64 topic
  2: list<PartitionOffset> offsets
}

/**
 * Records a bookie as the target of a copy, unless it is recorded already.
 * Result: the copy's stamp.
 */
struct AddCopy {
  1: Claim claim
  2: i64 ledger
  3: string bookie
}

/**
 * Closes a ledger and raises the partition's next offset. The first close wins:
 * a later one succeeds and changes nothing.
 */
struct CloseLedger {
  1: Claim claim
  2: i64 ledger
  3: Extent extent
  /**
   * The bookies that hold the ledger whole and synced. One is ignored if it has since been forgotten, or is unsure of
   * the run that it wrote in.
   */
  4: list<string> holders
}

/**
 * Removes closed ledgers from the chain, or an output, leaving tombstones, and raises the partition's start to
 * `start_offset`. Ledgers that are already gone are ignored.
 */
struct Trim {
  1: Claim claim
  2: list<i64> ledgers
  3: i64 start_offset
}

/** Leases `count` producer ids. A repeat wastes some. Result: the first of them. */
struct LeaseProducers {
  1: i32 count
}

/**
 * Changes those of a topic's settings that are set. New replicas without a
 * quorum take a majority, and a topic that is no longer buffered loses its sync
 * limits. Nothing stored changes here: owners roll, and the controller adds and
 * drops copies.
 */
struct AlterTopic {
  1: i64 topic
  2: optional i32 replicas
  3: optional i32 quorum
  4: optional i32 max_message_bytes
  5: optional i64 retention_ms
  6: optional i64 retention_bytes
  7: optional bool buffered
  8: optional i64 sync_count
  9: optional i64 sync_bytes
  10: optional i64 sync_interval_ms
  200: optional bool used_by_kafka
  201: optional bool compact
  202: optional i64 compact_interval_ms
  203: optional i64 tombstone_retention_ms
}

/**
 * Names a partition's next owner, which must be a broker that may be given partitions. Naming the owner changes
 * nothing, unless that replaces another next owner.
 */
struct Move {
  1: Claim claim
  2: string next_owner
}

/**
 * Starts the layout after `layout`. It is refused as stale until every partition
 * has been cut for that one. A partition that is added begins with a cursor for
 * each group that reads the topic, so that none of them skips its messages.
 */
struct Resize {
  1: i64 topic
  2: i32 layout
  3: i32 partitions
}

/** Brings a partition up to the topic's layout, at its next offset. Every ledger must be closed. */
struct MakeCut {
  1: Claim claim
  2: i32 layout
}

/** Makes a group, unless there is one of that name. Result: its id. */
struct CreateGroup {
  1: string name
}

/** Removes a group, if it is there, unless it has members. */
struct DeleteGroup {
  1: i64 group
}

/**
 * Adds a member. One with a known id and a new incarnation takes the old one's place, with new grants; the plan
 * stays current if it subscribes to the same topics.
 */
struct Join {
  1: i64 group
  2: GroupMember member
  /** As in Seek. */
  210: string group_name
}

/**
 * Removes a member, if it is there with this incarnation, and grants what it held to those that the plan names. A
 * coordinator that expires a member gives its epoch.
 */
struct Leave {
  1: i64 group
  2: string member
  3: i64 incarnation
  4: optional i64 epoch
}

struct Share {
  1: i64 topic
  2: i32 partition
  3: string member
}

/**
 * Changes the plan for some partitions, and makes it current. Those without a
 * holder are granted at once. It is refused as stale if the generation has passed.
 */
struct Plan {
  1: i64 group
  2: i64 epoch
  3: i64 generation
  4: list<Share> shares
}

/**
 * Moves a cursor forward, if the grant still holds. With `release`, the partition
 * is then granted to the member that the plan names.
 */
struct Commit {
  1: i64 group
  2: i64 topic
  3: i32 partition
  4: i64 grant
  5: i64 offset
  6: bool release
  7: i64 time
  /** The lost offsets that the cursor may pass, in order. Only a broker can read their bounds from a ledger. */
  200: list<Range> lost
}

struct CursorMove {
  1: i32 partition
  2: i64 offset
  /** Unless this is 0, the move is refused if the partition is not held under this grant. */
  3: i64 grant
  /** The move applies only to a partition with no offset and no holder. */
  4: bool initial
}

/**
 * Sets cursors, and renews their grants so that no commit made before can follow. Members that are Kafka clients have
 * no grants, and are expelled instead.
 */
struct Seek {
  1: i64 group
  2: i64 topic
  3: list<CursorMove> moves
  /** The sequence as the caller last saw it. A cursor that a later seek has moved is left as it is. */
  4: i64 after
  /** If set, it takes the place of `group`, and the same command makes the group if need be. */
  210: string group_name
}

/** Replaces a group's members with a generation of Kafka clients, leader first. */
struct StoreGeneration {
  1: i64 group
  2: i64 epoch
  /** The group's `generation` as the coordinator has just seen it. A late copy of the command is thus refused. */
  3: i64 after
  4: KafkaGeneration kafka
  5: list<GroupMember> members
  /** The partitions that the members' assignments name. */
  6: list<Share> shares
}

/**
 * Sets cursors for a Kafka client, forwards or back. It must be a member that has the group's generation. With a
 * negative generation the group must have no members, and is made if need be.
 */
struct CommitOffsets {
  1: string group_name
  2: i32 generation
  3: string member
  4: string instance
  5: list<OffsetCommit> offsets
  6: i64 time
  /** The sequence as the caller last saw it. The command is refused as stale if a cursor has been set since. */
  7: i64 after
}

/**
 * Gives a transactional id to a producer, at a new epoch, and aborts its open transaction. A new id takes the place of
 * the one that has been idle longest, if the cluster has its limit of them.
 */
struct InitTransactor {
  1: string name
  2: i32 timeout_ms
  3: i64 nonce
  /** The sequence as the caller last saw it. The command is refused as stale if the id has been taken since. */
  4: i64 after
  /** If set, the caller is the producer that had this epoch, and is refused if another has taken the id. */
  5: optional ProducerEpoch resume
}

struct TopicPartition {
  1: i64 topic
  2: i32 partition
}

/**
 * Adds partitions, and a Kafka client's offsets, to a producer's transaction. It begins one if none is open, unless
 * `only_if_open` is set. Result: the transaction's number.
 */
struct AddToTransaction {
  1: string name
  2: ProducerEpoch writer
  3: list<TopicPartition> partitions
  /** They are checked as a commit is. `after` is ignored. */
  4: optional CommitOffsets offsets
  5: bool only_if_open
  6: i64 time
}

/**
 * Commits or aborts the transaction of an epoch, and raises the epoch. A commit becomes an abort if any of its cursors
 * cannot be moved. If that transaction has ended already, nothing changes. Result: its TransactionState.
 */
struct EndTransaction {
  1: string name
  2: ProducerEpoch writer
  3: bool commit
  /** The cursors of Quire's groups that move if it commits. */
  4: list<Commit> cursors
  /**
   * Set for a Kafka client that keeps its epoch from one transaction to the next. It may end a transaction only if that
   * has this number or a lower one.
   */
  5: optional i64 latest_number
  6: i64 time
}

/** Aborts a transaction that has outlasted its timeout, if it is still open, and raises the epoch. */
struct ExpireTransaction {
  1: string name
  2: i64 number
}

/** Removes a partition's participants in some transactions that have ended. Their markers have been stored. */
struct RemoveParticipants {
  1: Claim claim
  2: list<i64> numbers
}

/** Makes a token, unless the same one is there. The id given is ignored. */
struct CreateToken {
  1: Token token
}

/** Revokes a token, if it is there. */
struct RevokeToken {
  1: string hash
}

/**
 * Makes the token "admin", with every right, and revokes the last of that name.
 * If any token has ever had the hash, it changes nothing.
 */
struct SeedAdmin {
  1: string hash
}

/** Makes a queue, and its dead-letter topic unless there is one of that name. Result: the queue's id. */
struct CreateQueue {
  1: Queue queue
  2: Topic dead_letter
  /** Where the queue begins, by partition. In any other it begins at the start. */
  200: list<i64> starts
}

/** Changes those of a queue's settings that are set. */
struct AlterQueue {
  1: i64 queue
  2: optional i64 lease_ms
  3: optional i32 max_attempts
  4: optional i64 backoff_ms
  5: optional i64 max_backoff_ms
  6: optional i64 job_timeout_ms
  7: optional bool paused
}

/** Makes done a queue's messages below an offset in each partition, and its redriven letters. */
struct PurgeQueue {
  1: i64 queue
  2: list<i64> ends
}

enum JobAction {
  RETRY = 1,
  DISCARD = 2,
  REDRIVE = 3,
}

/** Changes some jobs of a queue. It is refused as stale if one has moved on to a state that the action is not for. */
struct ChangeJobs {
  1: i64 queue
  2: JobAction action
  3: list<JobPlace> jobs
}

/** Removes a queue, if it is there. */
struct DeleteQueue {
  1: i64 queue
}

/** Raises the offset below which a queue's dead letters are redriven. */
struct Redrive {
  1: i64 queue
  2: i64 limit
  /** How many letters the limit covers. It is the command's result. */
  200: i64 count
}

/**
 * Records what a queue's coordinator has done. The claim is to the topic's partition 0.
 * Within an epoch, one whose sequence is not above the last is a repeat.
 */
struct AdvanceQueue {
  1: Claim claim
  2: i64 queue
  3: i64 sequence
  4: list<QueueCursor> changes
  /** How many of the offsets that are done were gaps. */
  5: i64 skipped
  /** Raises the queue's `letters_checked`. */
  200: i64 letters_checked
  /** The answers that caused the changes, as in QueueReceipts. */
  201: binary receipts
  /** The queue's revision when the coordinator started. The command is refused as stale if that has passed. */
  202: optional i64 revision = 0
  /** Those of the queue's `discarded` that the changes have dropped. */
  203: list<JobPlace> discarded
}

// The controller's own commands, which `propose` refuses.

/** Gives the cluster its id, unless it has one. */
struct BeginCluster {
  1: string cluster
}

/**
 * Records a node as it describes itself, and as live unless it is offline. A bookie's
 * earlier run is refused, and if its `sure_since` has risen, none of its copies is whole any more.
 */
struct Register {
  1: Node node
}

/** Records a node, if it is there, as not live. */
struct MarkDead {
  1: string node
}

/**
 * Removes a node, unless it is live or has copies or tombstones. What it still
 * owns is left without an owner.
 */
struct RemoveNode {
  1: string node
}

/** Removes the tombstones that have not since been replaced by ones with other stamps. */
struct RemoveTombstones {
  1: list<Tombstone> tombstones
}

/** Ends a restore, by moving every sequence and every partition's offsets into a later era. */
struct BeginEra {
  1: i64 era
}

/** Starts or cancels the emptying of a node. It is refused if too few brokers or bookies would remain. */
struct Drain {
  1: string node
  2: bool cancel
}

/** Removes a node that is not live, with its copies and tombstones, and bars its id for good. */
struct Forget {
  1: string node
}

/** Records that a node has been given its share, by clearing its `rebalancing`. */
struct EndRebalance {
  1: string node
}

/** Records a bookie that takes writes as the target of a copy of a closed ledger, unless it is recorded already. */
struct BeginCopy {
  1: i64 ledger
  2: string bookie
}

/** Marks a copy whole, unless its stamp has changed or its bookie has become unsure of `run`. */
struct ConfirmCopy {
  1: i64 ledger
  2: string bookie
  3: i64 stamp
  /** The bookie's run when the copying began. */
  4: i64 run
}

/**
 * Replaces a copy of a closed ledger with a tombstone. It is refused unless the
 * topic's replicas are whole without it, on live bookies that are not draining,
 * or the ledger has no entry left to hold.
 */
struct DropCopy {
  1: i64 ledger
  2: string bookie
  3: i64 stamp
}

/**
 * Marks a whole copy as not whole, under a new stamp. If the ledger is open, asks for it to be rolled.
 * A copy that is not on record is recorded, or given a tombstone if its ledger is known to be removed.
 */
struct MarkDamaged {
  1: i64 ledger
  2: string bookie
}

/** Records entries as lost. It is refused unless the ledger's copies are still those that were found to lack them. */
struct DeclareLost {
  1: i64 ledger
  2: Range entries
  3: list<Copy> copies
}

/** Starts a group's next epoch under a coordinator, if `epoch` is still its current one. */
struct AssignGroup {
  1: i64 group
  2: i64 epoch
  3: string coordinator
}

/**
 * Issues a number, and so raises the version. A change of the Raft group's members does not raise it, so this
 * command follows one, and the versions that nodes then report show which of them have the change.
 */
struct BumpVersion {}

/** Raises the cluster's format. It is refused while a known node does not support the new one. */
struct RaiseFormat {
  1: i32 format
}

/**
 * Carries the command of a client's call. A call that has a receipt gets that receipt's
 * outcome. Any other is refused if it would change something, and a call with an
 * overlapping subject has been accepted since its index.
 */
struct Call {
  1: i64 id
  /** The index of the latest receipt when the call began. */
  2: i64 index
  /** What it changes, as a path: "group/billing" overlaps "group/billing/topic/orders". */
  3: string subject
  /** Unset if the call finds nothing to do. It must still overtake earlier calls. */
  4: optional Command command
}

union Command {
  1: CreateTopic create_topic
  2: DeleteTopic delete_topic
  3: Assign assign
  4: OpenLedger open_ledger
  5: AddCopy add_copy
  6: CloseLedger close_ledger
  7: Trim trim
  8: LeaseProducers lease_producers
  9: AlterTopic alter_topic
  10: Move move
  11: Resize resize
  12: MakeCut make_cut
  13: CreateGroup create_group
  14: DeleteGroup delete_group
  15: Join join
  16: Leave leave
  17: Plan plan
  18: Commit commit
  19: Seek seek
  20: CreateToken create_token
  21: RevokeToken revoke_token
  22: SeedAdmin seed_admin
  23: CreateQueue create_queue
  24: DeleteQueue delete_queue
  25: Redrive redrive
  26: AdvanceQueue advance_queue

  101: BeginCluster begin_cluster
  102: Register register_node
  103: MarkDead mark_dead
  104: RemoveNode remove_node
  105: RemoveTombstones remove_tombstones
  106: BeginEra begin_era
  107: Drain drain
  108: Forget forget
  109: EndRebalance end_rebalance
  110: BeginCopy begin_copy
  111: ConfirmCopy confirm_copy
  112: DropCopy drop_copy
  113: MarkDamaged mark_damaged
  114: DeclareLost declare_lost
  115: BumpVersion bump_version
  116: AssignGroup assign_group
  /** This command ends format 1, so it is numbered as one of that format's. No node that lacks it is sent it. */
  117: RaiseFormat raise_format

  /** Removes a group's cursors in a topic, unless a member subscribes to it. */
  200: TopicCursors delete_cursors
  201: StoreGeneration store_generation
  202: CommitOffsets commit_offsets
  203: AlterQueue alter_queue
  204: PurgeQueue purge_queue
  205: ChangeJobs change_jobs
  206: ReplaceLedgers replace_ledgers
  207: EndCompaction end_compaction
  /** Raises partitions' starts. */
  208: TopicOffsets truncate
  /** Asks the owners to compact now. */
  209: TopicOffsets want_compaction
  210: Call call
  211: AdoptLedger adopt_ledger
  220: InitTransactor init_transactor
  221: AddToTransaction add_to_transaction
  222: EndTransaction end_transaction
  223: RemoveParticipants remove_participants
  /** Only the controller gives this. */
  224: ExpireTransaction expire_transaction
}

struct Outcome {
  /** The command's result, for those that have one. */
  1: i64 value
  /** Why the command was refused. It then changed nothing. */
  2: optional MetaError refusal
}

struct Outcomes {
  /** The version of the metadata after the commands. */
  1: i64 version
  2: list<Outcome> outcomes
}

// Nodes

/** Partitions of one topic that refuse writes, and the reason of one of them. */
struct Stall {
  1: i64 topic
  2: i32 partitions
  3: string reason
}

/** How far a metastore node's disk had got. A disk that is found short of it has gone back in time. */
struct DiskProgress {
  1: string node
  /** A random name for the process that reported it. */
  2: string process
  /** How many times the node had ever stored entries or a vote. */
  3: i64 writes
}

/**
 * A wall clock has jumped forward to a reading, by so much more time than its node saw pass. The node may have been
 * down. The fields' names are stored, as JSON, in a metastore node's clock log.
 */
struct ClockJump {
  1: i64 to_millis
  2: i64 size_millis
}

/** A node's clocks as it sends a heartbeat, in Unix milliseconds. */
struct ClockReading {
  /** The same for nodes that share a wall clock. */
  1: string machine
  2: i64 wall_millis
  /** The cluster time that a broker keeps, once it has one. */
  3: optional i64 cluster_millis
  /** The jumps that a metastore node has recorded. */
  4: optional list<ClockJump> jumps
}

enum Agreement {
  /** The leader is about to hear more clocks, and the time is not to be used. */
  PENDING = 1,
  /** The time rests on one clock, though the cluster has others. Nothing is deleted by it. */
  UNCONFIRMED = 2,
  /** No single machine has decided the time, unless the cluster has no other. */
  AGREED = 3,
}

/** The median of the machines' wall clocks, in Unix milliseconds. */
struct ClusterTime {
  1: i64 millis
  2: Agreement agreement
  /** In a cluster on one machine, the jumps of its clock. They make no message older. */
  3: optional list<ClockJump> jumps
  /** How long the leader has seen an agreed time run without a jump. */
  4: i64 steady_millis
}

struct Heartbeat {
  /** The node as it sees itself; `live`, `draining` and `rebalancing` are ignored. */
  1: Node node
  /** The space on a bookie's disk. */
  2: i64 used_bytes
  3: i64 free_bytes
  /** The tombstones whose copies a bookie has durably deleted since its last answered heartbeat. */
  4: list<Tombstone> deleted
  /** The version of a metastore node's or a broker's own copy of the metadata. */
  5: i64 applied
  /** Some of the ledgers in which a bookie knows of damage. Each is repeated until it is repaired or deleted. */
  6: list<i64> damaged
  /** The highest era that a bookie has ever seen. */
  7: i64 era
  /** Some of the topics in which a broker's partitions refuse writes. */
  200: list<Stall> stalls
  /** How far a metastore node's own disk has got. */
  240: optional DiskProgress progress
  /** The highest ledger id that a bookie holds. */
  241: i64 last_ledger
  /** No call has yet reached this run of a bookie at its advertised address. */
  250: bool unreached
  /** The node's clocks. A node of format 1 gives none. */
  277: optional ClockReading clock
  /** Which process sent this heartbeat, and how many it has sent. A node of format 1 gives none. */
  278: optional HeartbeatCount count
}

struct HeartbeatCount {
  /** Random. */
  1: i64 process
  2: i64 sent
}

struct HeartbeatResponse {
  /** Some of the bookie's tombstones. Each is repeated until the bookie reports its copy deleted. */
  1: list<Tombstone> tombstones
  /** The addresses of the metastore's nodes. */
  2: list<string> metastore
  /** The cluster's era. A bookie takes no appends or tombstones of an earlier one. */
  3: i64 era
  /** A metastore node has yet to catch up with the leader. */
  4: bool behind
  /** For a metastore node, the progress of each of them. */
  240: optional list<DiskProgress> progress
  /** The leader is calling an unreached bookie, which is not ready until a call arrives. */
  250: bool probing
  /** For a broker, the cluster time. A leader of format 1 gives none. */
  277: optional ClusterTime time
  /** For a bookie, the ids of the ledgers that restores have abandoned. Damage to those is never repaired. */
  278: optional list<Range> abandoned
}

/** The cluster's id and version, and one node's record, all read at the same moment. */
struct ClusterInfo {
  1: string cluster
  2: i64 version
  /** The node that the caller named, if the cluster knows it. */
  3: optional Node node
}

struct NodeHealth {
  1: Node node
  2: bool leader
  3: string note
}

struct Health {
  /** The problems in words. There are none if the cluster is healthy. */
  1: list<string> problems
  2: i64 under_replicated
  3: list<NodeHealth> nodes
}

/** How far the emptying of a node has got. */
struct DrainStatus {
  1: Node node
  /** The node may be stopped for good. */
  2: bool done
  /** The partitions that a broker still owns, or the ledgers that a bookie still holds. */
  3: i64 remaining
  4: i64 remaining_bytes
  /** Why the drain is not advancing, if it is not. */
  5: string note
}

/** Messages that only a dead node holds. An open ledger's range is an upper bound. */
struct Loss {
  1: string topic
  2: i32 partition
  3: i64 first_offset
  4: i64 end_offset
}

struct ForgetResponse {
  1: Node node
  2: list<Loss> losses
}

/**
 * Only the leader answers these, once it has applied everything from earlier
 * terms. `cluster` is the caller's cluster id, or empty if it has none yet.
 */
service Metastore {
  /** Applies the commands in order, as one Raft entry. */
  Outcomes propose(1: string cluster, 2: list<Command> commands) throws (1: MetaError error)

  /** Returns the changes after a version, waiting up to `wait_ms` for one. Version 0 gets a full update. */
  Update watch(1: string cluster, 2: i64 after, 3: i32 wait_ms) throws (1: MetaError error)

  /** Returns the next page of a full update. A token works once, at the node that gave it, for half a minute. */
  Update nextPage(1: i64 token) throws (1: MetaError error)

  /** Reflects every command answered before the call began. `node` may be empty. */
  ClusterInfo standing(1: string cluster, 2: string node) throws (1: MetaError error)

  /** Answers once the metadata records the node as it describes itself, and as live. */
  HeartbeatResponse heartbeat(1: string cluster, 2: Heartbeat heartbeat) throws (1: MetaError error)

  Health health(1: string cluster) throws (1: MetaError error)

  /**
   * Starts to empty a node, or cancels that, and says at once how far it has got.
   * Repeat it until it is done. `node` is an id, an address or a metastore node's
   * name; of several nodes, it means the live one. `call`, which has no command, is
   * unset at format 1.
   */
  DrainStatus drain(1: string cluster, 2: string node, 3: bool cancel, 200: Call call) throws (1: MetaError error)

  /**
   * Lists what would be lost with a dead node and, if `confirm` is set, gives the
   * node up for good. Of several nodes, `node` means the dead one. A repeat that
   * names the id succeeds, and lists no losses. `call` is as in `drain`.
   */
  ForgetResponse forget(1: string cluster, 2: string node, 3: bool confirm, 200: Call call) throws (1: MetaError error)
}

// Among the metastore's own nodes

/** What one Raft entry holds. */
struct Entry {
  1: list<Command> commands
}

/** A Raft entry, as it is stored. */
struct LogEntry {
  1: i64 index
  2: i64 term
  3: i8 kind
  4: binary data
}

/** What a metastore node keeps beside its entries. */
struct LogState {
  1: i64 term
  2: i64 vote_term
  3: string vote
  /** How many times the node has stored entries or a vote, as in DiskProgress. */
  4: i64 writes
  /** The furthest that the node has seen each other node get. */
  5: list<DiskProgress> peers
  /** Why the log may lack what the node has acknowledged, until a leader has caught it up. */
  6: string doubt
  /** How the metastore as a whole was found to have lost confirmed changes. The node does not start again. */
  7: string loss
}

/** One write to a metastore node's log file. Its entries replace any from their first index on. */
struct LogRecord {
  1: LogState state
  2: list<LogEntry> entries
}

/** What a snapshot's file holds: the metadata, and where in the Raft log it stands. */
struct Snapshot {
  1: i64 index
  2: i64 term
  3: list<string> voters
  4: list<string> nonvoters
  /** The index of the entry that set the two lists. */
  5: i64 members_index
  6: binary state
}

/** How a metastore node describes itself to another. */
struct Greeting {
  /** Empty until the node has learned it from the log. */
  1: string cluster
  2: string id
  3: string name
  4: string address
  /** The node holds at least some of a Raft log. */
  5: bool has_log
  /** The leader's address, if it is known. */
  6: string leader
  /** The names of the peers that it was started with, its own included, in order. */
  7: list<string> peers
  /** The node's process as in DiskProgress, and how long that has run. */
  240: string process
  241: i64 uptime_ms
  /** Its Raft term, and the term and index of its last entry. */
  242: i64 term
  243: i64 last_term
  244: i64 last_index
  /** The node has a vote, and no reason to doubt its log. */
  245: bool electable
  /** The furthest that it has seen each metastore node get. */
  246: optional list<DiskProgress> progress
}

/** Opens a connection that then carries Raft's own protocol. */
struct Handshake {
  1: Greeting sender
  /** The id of the node that the connection is meant for. */
  2: string receiver
}

service Peer extends Metastore {
  /** Any node answers, whatever its state and the caller's cluster. */
  Greeting hello(1: Greeting caller)
}
