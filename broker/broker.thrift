/*
 * Quire's public protocol.
 *
 * Connecting
 *   TCP, framed transport, strict binary protocol. A frame holds at most 16 MiB,
 *   and a request at most 262,144 list elements in all. Any broker answers any
 *   call and forwards what it does not own, so one address is enough.
 *
 *   A client may send more calls before earlier ones are answered. Replies come
 *   in any order and carry the call's sequence id. `produce` calls on one
 *   connection reach each partition in the order sent.
 *
 * Access
 *   A secure cluster speaks TLS 1.3 and no earlier version. Some Thrift libraries
 *   choose an earlier one unless they are told. Check the certificate against the
 *   cluster's CA and the name "quire-node", then call `authenticate` on each
 *   connection. Any call may be refused, whole, as UNAUTHENTICATED or FORBIDDEN.
 *   docs/tasks/tokens.md lists the right that each needs.
 *
 * Two ways to move messages
 *   `send` and `receive` take plain structs. They need no codec and no routing,
 *   and, like `seek`, wait up to 10 s for a partition that is moving. Start with those.
 *
 *   `produce` and `fetch` carry Kafka record batches, which are stored and served
 *   as they arrive. They report a move at once and leave retrying to the client,
 *   which can use `route` to go straight to each partition's owner.
 *
 * Groups
 *   A member calls `heartbeat` in a loop, reads the partitions that it is granted
 *   and commits what it has handled. See Heartbeat for the whole of it.
 *
 * Queues
 *   A worker calls `lease`, does each job, and calls `settle` for it. Nothing else
 *   is needed: a worker that dies loses its leases, and others get its jobs.
 *
 * Transactions
 *   Call `initTransactor` once. Then, for each transaction, `send` or `produce` with the
 *   Transactor, wait for every receipt, and call `endTransaction`, which returns the next one.
 *
 * Changes that arrive late, or twice
 *   A call that you have given up on may still arrive, after a later one. To have a
 *   change applied at most once, and never after a later change of the same thing,
 *   make it through the service Admin, with a Call.
 *
 * Large clusters
 *   The lists and the backup of Broker come whole, so they grow with the cluster and may
 *   pass the frame limit. The service Paged gives them a part at a time.
 *
 * Conventions
 *   Times are milliseconds since the Unix epoch. A number left at zero takes its
 *   default. An offset names one message of a partition for ever; offsets are
 *   dense except across a Gap. An error of the whole call is thrown; an error of
 *   one partition comes in that partition's result, and the others go ahead.
 *
 *   Wherever a topic is named, `topic_id` may pin it. If the topic has been
 *   deleted the call then fails, even if another has been made under its name.
 *
 *   Every string in a reply is valid UTF-8.
 *
 * Later releases
 *   Error codes may be added, and so may calls, fields and the values of other
 *   enums. Generated code shows a code that it does not know as a bare number, or
 *   as null in Java. Treat it as a failure: report `message`, and check
 *   `outcome_unknown`.
 */

namespace c_glib Quire
namespace cpp quire
namespace d quire
namespace dart quire
namespace delphi Quire
namespace go brokerapi
namespace haxe quire
namespace java io.github.quiremq
namespace kotlin io.github.quiremq
namespace netstd Quire
namespace perl Quire
namespace php Quire
namespace py quire
namespace rb Quire

enum ErrorCode {
  /** The request is malformed, or names a partition that does not exist. */
  INVALID = 1,
  /** Something is over a limit, which the message names. */
  TOO_LARGE = 2,
  /** A batch fails its checksum or cannot be decoded. */
  CORRUPT_BATCH = 3,
  TOPIC_NOT_FOUND = 4,
  TOPIC_EXISTS = 5,
  /** The offset is past the partition's end. */
  OFFSET_OUT_OF_RANGE = 6,
  /** The partition is moving, or its owner is out of reach. Route again and retry. */
  NOT_OWNER = 7,
  /** The cluster cannot do this now, for the reason in the message. Retry. */
  UNAVAILABLE = 8,
  /** Too few bookies can take writes for the topic's settings. A write may be retried. */
  NOT_ENOUGH_BOOKIES = 9,
  /**
   * The sequence is not the next one, nor that of a remembered batch. Resend
   * from `expected_sequence`. A producer that cannot must take a new id.
   */
  OUT_OF_SEQUENCE = 10,
  /**
   * The partition no longer remembers producers this old, and so cannot tell a
   * retry from a new batch. Take a new id above `producer_floor`.
   */
  PRODUCER_EXPIRED = 11,
  /**
   * The topic has been resized since the batch was routed. No attempt of this
   * batch was stored, or ever will be, and it has used up no sequence. To keep
   * each key's order, get an answer to every batch of the old layout before
   * sending any by the new.
   */
  WRONG_LAYOUT = 12,
  GROUP_NOT_FOUND = 13,
  /** The group has members, or has members that are Kafka clients and so can take no others. */
  GROUP_IN_USE = 14,
  /** The member has expired or left, and holds nothing. Join again, with version 0. */
  UNKNOWN_MEMBER = 15,
  /** Another process has joined under the member's id. Stop. */
  MEMBER_REPLACED = 16,
  /** The partition has been granted again. Stop reading it under this grant. */
  STALE_GRANT = 17,
  /** The connection has presented no token, or one that is unknown or revoked. */
  UNAUTHENTICATED = 18,
  /** The token lacks a right that the call needs. */
  FORBIDDEN = 19,
  TOKEN_EXISTS = 20,
  TOKEN_NOT_FOUND = 21,
  /** The token is over its rate, and the broker has no memory left for delaying the write. Retry in a second. */
  OVER_RATE = 22,
  QUEUE_NOT_FOUND = 23,
  QUEUE_EXISTS = 24,
  /** The job's lease has expired, or the job has already been settled in another way. */
  LEASE_LOST = 25,
  /**
   * The Call can no longer be applied, as when another has changed the same thing since
   * its index. Unless the outcome is unknown, none of its tries is in effect or will be,
   * so the change may be made again with a new Call.
   */
  STALE_CALL = 40,
  /** The partition has stored a batch of a later epoch of this producer, or another has taken its transactional id. */
  PRODUCER_FENCED = 41,
  /** The queue has no such job, or the job is not in a state that the call is for. */
  JOB_NOT_FOUND = 42,
  /** The transaction is not open: it has timed out, or has been ended. `endTransaction` says which way. */
  TRANSACTION_ENDED = 43,
  /** The cluster no longer knows the transactional id, or how that transaction ended. Call `initTransactor` again. */
  TRANSACTOR_NOT_FOUND = 44,
}

exception QuireError {
  1: ErrorCode code
  /** One line, fit to show to a person. */
  2: string message
  /**
   * False: this call changed nothing. True: it may have taken effect, or may
   * yet. Neither says anything of an earlier attempt. A call whose reply never
   * comes has an unknown outcome too.
   */
  3: bool outcome_unknown
  /** With OUT_OF_SEQUENCE. */
  4: i32 expected_sequence
  /** With PRODUCER_EXPIRED. */
  5: i64 producer_floor
  /** With PRODUCER_EXPIRED, for a batch `in_doubt`: no attempt of it was stored, or ever will be. */
  6: bool never_stored
}

/**
 * Identifies one change, and is the same in all of its tries. Once a try has been applied, later
 * tries get its result. The cluster remembers its last 8,192 changes.
 */
struct Call {
  /** Random, and not 0. */
  1: i64 id
  /** What `changeIndex` returned just before the first try. */
  2: i64 index
}

// Topics

enum Durability {
  /** A bookie confirms a message once it has synced it. */
  SYNCED = 1,
  /**
   * A bookie confirms a message once its operating system has it, and syncs it
   * soon after. A power cut may lose what was not yet synced, which is then a Gap.
   */
  BUFFERED = 2,
}

struct TopicSettings {
  /** How many partitions take writes, 1 to 10,000. Default 1. */
  1: i32 partitions
  /** How many bookies store each message, 1 to 9. Default 3; 1 on an all-in-one server. */
  2: i32 replicas
  /** How many of them must have confirmed it before it is acknowledged. Default: a majority. */
  3: i32 quorum
  /** The most bytes in a message's key, value and headers together. At most, and by default, 8 MiB. */
  4: i32 max_message_bytes
  /** How long a message is kept after it is stored: at least 1,000, or -1 for ever. Default 7 days. */
  5: i64 retention_ms
  /**
   * Each partition keeps this many of its newest stored bytes, and a little more,
   * unless `retention_ms` removes them first. Default, and -1: no limit.
   */
  6: i64 retention_bytes
  /** Default SYNCED. */
  7: Durability durability
  /**
   * Only with BUFFERED: a partition is synced after so many messages, stored bytes
   * or milliseconds, whichever comes first. The first two have no limit by default,
   * and with -1. The interval is at most an hour, and by default 1,000.
   */
  8: i64 sync_count
  9: i64 sync_bytes
  10: i64 sync_interval_ms
  /**
   * Keeps only each key's last message in each partition, at its offset. Every message must then have a key, and a null
   * value deletes its key. Turning it on makes both retentions default to no limit. The topic cannot be resized.
   */
  11: optional bool compact
  /**
   * How often a compacted topic is compacted, and how long a null value is kept once its key's earlier
   * values are gone. Each is at least 1,000. The defaults are an hour and a day. Any topic can be given the second in
   * advance.
   */
  12: i64 compact_interval_ms
  13: i64 tombstone_retention_ms
}

struct PartitionOffset {
  1: i32 partition
  2: i64 offset
}

struct Topic {
  /** 1 to 249 of a-z, A-Z, 0-9, '.', '_' and '-'; not "." or "..". */
  1: string name
  /** Never reused. */
  2: i64 id
  3: TopicSettings settings
  /** The version of the mapping from keys to partitions. It starts at 1. */
  4: i32 layout
}

struct CreateTopicRequest {
  1: string name
  2: TopicSettings settings
  /** A random number, unrelated to access tokens. A retry that repeats it succeeds where it would get TOPIC_EXISTS. */
  3: i64 token
}

struct AlterTopicRequest {
  1: string topic
  2: i64 topic_id
  /**
   * Zero leaves a setting as it is, except that new replicas take a majority as
   * their quorum, and SYNCED clears the sync limits. The number of partitions
   * cannot be changed here.
   */
  3: TopicSettings settings
}

enum GapReason {
  /** Retention or a truncation removed the messages. */
  EXPIRED = 1,
  /** Storage failed. The range is an upper bound: much of it may never have been written. */
  LOST = 2,
  /** The metastore was restored from a backup. Whatever was written after that may be in the range. */
  RESTORED = 3,
  /**
   * Nothing is lost: compaction removed the messages, or the offsets hold transactions' markers and aborted messages.
   * Go on from its end. `receive` only moves `next_offset`.
   */
  COMPACTED = 4,
}

/** Offsets from `first_offset` up to, not including, `next_offset` hold nothing that can be read. */
struct Gap {
  1: i64 first_offset
  2: i64 next_offset
  3: GapReason reason
}

/** The oldest transaction that is open in a partition. No message is read from its first one on, until it ends. */
struct OpenTransaction {
  /** Its transactional id. */
  1: string id
  2: i64 first_offset
  /** How long ago it began, and after how long it is aborted. */
  3: i64 age_ms
  4: i32 timeout_ms
}

struct PartitionDescription {
  1: i32 id
  /** The owner's address; empty while there is none. */
  2: string owner
  /** The earliest offset held, and the next to be written. */
  3: i64 start_offset
  4: i64 end_offset
  /** The addresses of the bookies now written to. */
  5: list<string> bookies
  /** Set if the owner did not answer; the offsets are then those last recorded. */
  6: optional QuireError error
  /** A resize has removed it. It takes no writes, and is listed until retention has emptied it. */
  7: bool removed
  /** In order: what has been lost, from `start_offset` on. */
  8: list<Gap> gaps
  9: optional OpenTransaction open_transaction
}

/** A queue keeps messages that are past their topic's retention, since it has yet to finish or redrive them. */
struct RetentionHold {
  1: string queue
  /** About how many stored bytes, in one replica. */
  2: i64 bytes
}

struct TopicDescription {
  1: Topic topic
  2: list<PartitionDescription> partitions
  /** Which partitions cannot be written and why, in words; empty if all can. */
  3: string unwritable
  /** The largest first. */
  4: list<RetentionHold> holds
}

// Routing

struct Owner {
  /** Empty while the partition has no owner. */
  1: string address
  /** Grows with each change of owner. Where brokers disagree, the highest is right. */
  2: i64 epoch
}

struct Route {
  1: Topic topic
  /** Indexed by partition. It goes on past `topic.settings.partitions` for those removed, which can still be read. */
  2: list<Owner> owners
  /** The addresses of the live brokers. */
  3: list<string> brokers
  /** This broker cannot reach the metastore, so others may know better. */
  4: bool out_of_touch
  /**
   * The produce rate of the caller's token. Unless it is 0, a healthy broker may delay
   * a write for any length of time, so a late answer is no sign of trouble.
   */
  5: i64 produce_rate
}

// Writing

enum Acks {
  /** Answer once the topic's quorum of bookies have confirmed the message. */
  QUORUM = 0,
  /** Answer once the owner has taken it. There is no offset, and it may be lost. */
  NONE = 1,
  /** Answer once one bookie has it. There is no offset, and it may be lost. */
  ONE = 2,
  /** Answer once every bookie still written to has it, and at least the quorum. */
  ALL = 3,
}

struct Header {
  /**
   * A write whose key is not UTF-8 is INVALID, in a batch too. In a key that an
   * earlier release stored, each run of invalid bytes is read as "?".
   */
  1: string key
  2: optional binary value
}

/** An unset key or value is null, which differs from empty. */
struct Message {
  1: optional binary key
  2: optional binary value
  /** In order; keys may repeat. At most 1,024. */
  3: list<Header> headers
  /** Default: when the broker received it. */
  4: optional i64 timestamp
}

/** Names one transaction of a transactional id. Each has another epoch, or another producer id. */
struct Transactor {
  1: string id
  2: i64 producer
  3: i16 epoch
}

struct SendRequest {
  1: string topic
  2: i64 topic_id
  3: list<Message> messages
  /**
   * If unset, a message with a key goes to partition
   * (murmur2(key) & 0x7fffffff) % partitions, as with Kafka's Java client, and
   * those without go together to a partition of the broker's choice, or to
   * another if that refuses them. The messages for one partition are stored
   * together, in order, or not at all, and may take up to 9 MiB. If any message
   * is too large, none is stored.
   */
  4: optional i32 partition
  5: Acks acks
  /**
   * To make retries safe, set `partition`, an id from `issueProducer`, and as
   * `sequence` the number of messages stored in that partition under that id so
   * far. A retry of the same request then gets its first offsets back. Every
   * such request counts as `in_doubt`, so after PRODUCER_EXPIRED with
   * `never_stored` it is safe to send the messages under a new id.
   */
  6: i64 producer
  7: i32 sequence
  /** As in PartitionBatch. Set it when you take a new id while a request's outcome is unknown. */
  8: optional list<i64> replaces
  /**
   * Makes the messages part of a transaction, in place of `producer`. It needs `partition`, and as `sequence` the
   * number of messages that this transaction has stored there so far.
   */
  9: optional Transactor transactor
}

struct Receipt {
  1: i32 partition
  /** -1 with acks NONE and ONE, and with an error. */
  2: i64 offset
  3: optional QuireError error
}

struct PartitionBatch {
  1: string topic
  2: i64 topic_id
  3: i32 partition
  /**
   * The layout that the batch was routed by, or 0 for any. Until the partition
   * has caught up with a new layout, the answer is UNAVAILABLE.
   */
  4: i32 layout
  /**
   * One Kafka record batch: magic 2, in any of Kafka's five codecs, not a
   * control batch, with offset deltas from 0 in order. Its records take at most
   * 9 MiB, before and after compression. The broker fills in the base offset.
   *
   * With a producer id from `issueProducer` (else -1), the base sequence counts
   * that producer's messages to this partition from 0, and wraps to 0 after
   * 2^31-1. The partition remembers the last 8 batches of each producer and
   * answers a repeat of one with its first offset, so keep at most 8 unanswered.
   * A higher producer epoch begins again at sequence 0, and ends the lower ones.
   */
  5: binary batch
  /**
   * Makes the write conditional: the writer has read the partition up to this offset. If another conditional
   * batch may be stored there or later, the answer is OUT_OF_SEQUENCE, and the writer should read on and decide
   * again. Queues write their dead letters so.
   */
  6: optional i64 read_to
  /**
   * An earlier attempt of this batch had an unknown outcome. A partition that has
   * forgotten the producer then searches its log, and answers with the batch's first
   * offset or with `never_stored`, unless that part of the log has expired or been lost.
   */
  7: bool in_doubt
  /**
   * Lower ids that this producer gave up while batches were in doubt. Once this batch
   * is stored the partition takes nothing new under them, so none of those can follow it.
   */
  8: optional list<i64> replaces
  /**
   * A partition that has forgotten the producer takes this batch if its sequence is 0, although it may be a retry.
   * Kafka's clients need that, since they keep their ids for ever.
   */
  9: bool may_return
  /**
   * Required with a transactional batch, which has the producer id and epoch of a Transactor. The partition is added to
   * that transaction, unless `already_added` says that a Kafka client has done so itself.
   */
  10: optional string transactional_id = ""
  11: optional bool already_added = false
}

struct ProduceRequest {
  1: list<PartitionBatch> batches
  2: Acks acks
  /** Answer NOT_OWNER for what this broker does not own, and forward nothing. */
  3: bool direct
}

// Reading

/** What a reader sees of transactions. With the first two, a partition seems to end where an open one begins. */
enum Isolation {
  /** Only committed messages, and those that are in no transaction. */
  COMMITTED = 0,
  /** Those, and the control batches that mark where transactions end. */
  COMMITTED_WITH_MARKERS = 1,
  /** Every batch that is stored. */
  UNCOMMITTED = 2,
}

struct Position {
  1: string topic
  2: i64 topic_id
  3: i32 partition
  /** The next offset wanted. */
  4: i64 offset
  /** Unless 0, the partition seems to end where messages of a later layout than this begin. */
  5: i32 layout
  /** As in FetchRequest, for this position alone. Default: no limit of its own. */
  6: optional i32 max_bytes
  /** Only `fetch` takes another than COMMITTED. */
  7: optional Isolation isolation = Isolation.COMMITTED
}

struct FetchRequest {
  /** Served in order while there is room, so rotate the list to be fair. */
  1: list<Position> positions
  /** Default 1 MiB, at most 4 MiB. The reply may pass it by one batch or message. */
  2: i32 max_bytes
  /** How long to wait when there is nothing to return, at most 30,000. Default: no wait. */
  3: i32 wait_ms
  /** As in ProduceRequest. */
  4: bool direct
  /** Only find out whether there is something to read: leave batches out, and stop at the first position with any. */
  5: bool peek
}

struct StoredBatch {
  /**
   * As produced, with its base offset. It may begin before the offset asked for. Check its CRC. After compaction its
   * records' offsets may not be consecutive.
   */
  1: binary batch
  /** When the owner stored it. It never goes back within a partition. */
  2: i64 append_time
  /** The topic's layout when it was stored. */
  3: i32 layout
  /** How many offsets just before the batch have nothing to read, as in a Gap that is COMPACTED. */
  4: optional i64 removed_before = 0
}

/** Holds batches, a gap that begins at the offset asked for, or an error. */
struct Fetched {
  /** Which of the request's positions this answers, from 0. */
  1: i32 position
  2: list<StoredBatch> batches
  3: optional Gap gap
  4: optional QuireError error
  /** The next offset to be written, or the first of an open transaction. */
  5: i64 end_offset
}

struct FetchResponse {
  /** Positions with nothing to report are left out. */
  1: list<Fetched> results
  /** As in Route: the partitions may have moved without this broker knowing. */
  2: bool out_of_touch
}

struct StoredMessage {
  1: i64 offset
  2: i64 append_time
  3: Message message
}

/** Holds messages, a gap that begins at the offset asked for, or an error. */
struct Received {
  /** Which of the request's positions this answers, from 0. */
  1: i32 position
  2: list<StoredMessage> messages
  3: optional Gap gap
  4: optional QuireError error
  /** The offset to ask for next. */
  5: i64 next_offset
  /** The next offset to be written, or the first of an open transaction. */
  6: i64 end_offset
}

struct SeekQuery {
  1: string topic
  2: i64 topic_id
  3: i32 partition
  /** An append time to search for. */
  4: optional i64 time
  /** An offset to measure the backlog from. */
  5: optional i64 backlog_from
  /** Instead of `time`: search for the first message whose own timestamp is this or later. */
  6: optional i64 timestamp
  /** Only with COMMITTED does a backlog leave out markers and aborted messages. */
  7: optional Isolation isolation = Isolation.COMMITTED
}

struct SeekRequest {
  1: list<SeekQuery> queries
  /** As in ProduceRequest; a move is then reported at once. */
  2: bool direct
  /** Do not make sure that the owner is still in charge. That is quicker, but an end may then be too low. */
  3: bool unconfirmed
}

struct Offsets {
  /** The earliest offset held, and the next to be written or, unless UNCOMMITTED, the first of an open transaction. */
  1: i64 start_offset
  2: i64 end_offset
  /** The first offset appended at or after the time asked for, else `end_offset`. */
  3: i64 offset
  4: optional QuireError error
  /**
   * How many messages there are from `backlog_from` on, and the first one's append time.
   * Gaps do not count. They are set beside `error` if that message cannot be read.
   */
  5: i64 backlog
  6: i64 backlog_time
  /** About how many stored bytes those messages take. */
  7: i64 backlog_bytes
  /** Why the partition refuses writes; empty if it takes them. */
  8: string stall
  /** With a query's `timestamp`, that of the message at `offset`. It is unset if no message has been found. */
  9: optional i64 timestamp
  /** Where the stored offsets end. It is below `end_offset` only if the partition ends with a gap of lost offsets. */
  10: i64 message_end
  /** The stored bytes of one replica. */
  11: i64 stored_bytes
  /** Set while a transaction is open in the partition, with the next offset to be written. */
  12: optional OpenTransaction open_transaction
  13: optional i64 uncommitted_end
}

// Groups

/**
 * Keeps a member in its group, and asks for its assignment. Send the next as soon as
 * one is answered, even while a message is being handled. For each grant in the answer:
 *
 * - If its number is new, read the partition from its offset, with its layout in
 *   each Position. If that offset is -1, choose where to start and commit that.
 *   Commit the offset after each message or gap once it is handled.
 * - If it is revoked, finish the current message and commit with `release`. The
 *   partition goes to nobody else until then, or until this member expires.
 *
 * A grant that is no longer listed is lost: stop reading, and commit nothing.
 */
struct Heartbeat {
  /** 1 to 249 bytes of printable text; not "." or "..". The group is created if it is missing. */
  1: string group
  /**
   * Random, or fixed, by the rules for a topic's name. A process that joins under the
   * id of a member takes its place and its partitions, with new grants and no rebalance.
   */
  2: string member
  /** A random number other than 0, which tells this process from others with the same id. It is no access token. */
  3: i64 token
  /** The version of the last Assignment received, or 0 to join. */
  4: i64 version
  /** `topics`, `session_ms` and `plans` are read only when joining. At most 1,000 topics. */
  5: list<string> topics
  /** How long the member may be silent before it expires, from 1 s to 1 h. Default 10 s. */
  6: i32 session_ms
  /** The member will make the group's plans while it is the leader. Otherwise the coordinator does. */
  7: bool plans
  /** How long to wait for an assignment of another version. It is cut to a third of the session. */
  8: i32 wait_ms
  /** The grants that the member has paused, which `describeGroup` reports. */
  9: list<i64> paused
  /** As in ProduceRequest. */
  10: bool direct
  /**
   * When joining, what `changeIndex` has just returned, or 0. A join that arrives after a later
   * join or leave of the same member is then refused as UNAVAILABLE, and displaces nobody.
   */
  11: i64 index
}

struct Grant {
  1: string topic
  2: i64 topic_id
  3: i32 partition
  /** Never repeated, and later grants have greater ones. */
  4: i64 number
  /** The group's cursor: the next offset to handle, or -1 if it has never had one. */
  5: i64 offset
  /**
   * The latest layout that the group may read. It rises once the group has
   * committed all that the topic stored before a resize, which keeps keys in order.
   */
  6: i32 layout
  7: bool revoked
}

struct Share {
  1: string topic
  2: i32 partition
  /** Empty in a PlanRequest for a partition that has no member. */
  3: string member
  /** As in PartitionDescription. Such a partition has little left to read. */
  4: bool removed
}

struct Member {
  1: string id
  2: list<string> topics
}

/** The leader is to answer with `submitPlan` within 5 s, or the coordinator makes its own. */
struct PlanRequest {
  1: i64 id
  2: list<Member> members
  /** Every partition to be read, in order, with its member in the current plan. */
  3: list<Share> shares
}

struct Assignment {
  /** Never 0. It changes with everything here but the grants' offsets. */
  1: i64 version
  2: list<Grant> grants
  3: optional PlanRequest plan_request
  /** The address of the broker that heartbeats are forwarded to. */
  4: string coordinator
  /** The plan is up to date, and the member has been granted all that it gives it. */
  5: bool settled
  /** The coordinator cannot reach the metastore, and may have been replaced. Try another broker next. */
  6: bool out_of_touch
}

struct Commit {
  1: i64 topic_id
  2: i32 partition
  /** The grant's number. */
  3: i64 grant
  /**
   * The next offset to handle. One below the cursor changes nothing, and one past the partition's
   * end is OFFSET_OUT_OF_RANGE. If only the owner can tell, and is away, the error is UNAVAILABLE.
   */
  4: i64 offset
  /** Also give the partition up. */
  5: bool release
  /**
   * The caller has compared `offset` with an `end_offset` of this partition, or has read up to
   * it. The owner is then not asked, so the commit is quicker and works while that is away.
   */
  6: bool checked
}

struct CommitOutcome {
  1: optional QuireError error
}

struct CursorMove {
  1: i32 partition
  2: i64 offset
  /** Unless 0, the move is refused if the partition is not held under this grant. */
  3: i64 grant
  /** Skip the partition if it has a cursor or a holder. This sets where a new group starts. */
  4: bool initial
}

struct GroupSummary {
  1: string name
  2: i32 members
  /** The topics that it subscribes to or has cursors in. */
  3: list<string> topics
}

struct GroupPartition {
  1: string topic
  2: i32 partition
  /** The member that holds the partition, or empty. */
  3: string member
  /** The next offset to handle, or -1 if the group has never had one. */
  4: i64 committed
  5: i64 end_offset
  /** How many messages are not committed, and how long ago the first was stored. -1 if its owner did not answer. */
  6: i64 lag
  7: i64 lag_ms
  /** Why it is not advancing, or that it has missed messages or soon will, in words; empty if all is well. */
  8: string note
  /** An upper bound on the messages that expired or were lost before the group read them. A seek sets it to 0. */
  9: i64 skipped
  /** No member subscribes to the topic or, if there is none, the last one did not. */
  10: bool unsubscribed
}

struct GroupDescription {
  1: string name
  /** A broker's address; empty while there is none. */
  2: string coordinator
  /** A member's id; empty while there is none. */
  3: string leader
  4: list<Member> members
  5: list<GroupPartition> partitions
  /** What its members speak: "quire" or "kafka". It is empty while there are none. */
  6: string protocol
}

// Transactions

struct InitTransactorRequest {
  /**
   * The transactional id, by the rules for a group's name. If it is empty, the broker makes up one that begins with "~",
   * and that no other token can use.
   */
  1: string id
  /** How long a transaction may be open before it is aborted. Default 1 min, at most 15. */
  2: i32 timeout_ms
  /** A random number other than 0. A retry that repeats it fences nobody, and gets the same answer. */
  3: i64 nonce
}

struct GroupCommits {
  1: string group
  2: list<Commit> commits
}

struct EndTransactionRequest {
  1: Transactor transactor
  /** Commit only after every message has its receipt: one that is still on its way may or may not be included. */
  2: bool commit
  /** Cursors that move if, and only if, the transaction commits. If any grant has ended, it aborts instead. */
  3: list<GroupCommits> cursors
}

struct TransactionOutcome {
  1: bool committed
  /** Why a commit was aborted: STALE_GRANT, PRODUCER_FENCED, or TRANSACTION_ENDED if it had timed out. */
  2: optional QuireError reason
  /** For the next transaction. It is unset if another producer has taken the id. */
  3: optional Transactor following
}

// Queues

struct QueueSettings {
  1: string topic
  /** Only one message of a key is leased at a time, and its later ones wait for that one's retries. */
  2: bool ordered
  /** How long a worker has a message before that counts as a failed attempt: 1 s to 12 h. Default 30 s. */
  3: i64 lease_ms
  /** After so many failed attempts a message is dead-lettered. Default 10. */
  4: i32 max_attempts
  /**
   * The wait before the first retry, which doubles for each later one up to `max_backoff_ms`.
   * Default 1 s and 5 min; at most 30 days.
   */
  5: i64 backoff_ms
  6: i64 max_backoff_ms
  /**
   * The dead-letter topic. If it is missing it is created, and keeps messages for ever. Default:
   * the queue's name and ".dead".
   */
  7: string dead_letter
  /**
   * How long a job may run, from 1 s to 30 days. Default, and -1: no limit. The worker should stop the job then, and
   * answer RETRY. Two seconds later, counting from the lease, the queue fails the attempt itself.
   */
  8: i64 job_timeout_ms
  /**
   * Only for `createQueue`, which takes at most one of them: begin at the first message that was appended at this
   * time or later, or at the topic's end. Default: the earliest message.
   */
  9: optional i64 start_time
  10: bool start_at_end
}

struct Queue {
  /** The rules for a topic's name apply. */
  1: string name
  /** Never reused. */
  2: i64 id
  3: QueueSettings settings
  /** It leases no jobs. */
  4: bool paused
}

struct LeaseRequest {
  1: string queue
  /** Unless 0, it pins the queue as `topic_id` does a topic. */
  2: i64 queue_id
  /** Names the process, by the rules for a topic's name. A random name will do. */
  3: string worker
  /** Default 1, at most 4,096. The reply stops at about 4 MiB. */
  4: i32 max_jobs
  /** How long to wait when there is no job, at most 30,000. Default: no wait. */
  5: i32 wait_ms
  /** As in ProduceRequest. */
  6: bool direct
  /**
   * `call` is 0, or a random number that stays the same when the request is retried. `retries` is how many tries came
   * before this one. The jobs of those tries, whose replies were lost, are released without using up an attempt.
   * If `call` is 0 they wait out their lease, which does use one up.
   */
  7: i64 call
  8: i32 retries
  /** Lease nothing, and only wait until there are jobs. A worker on several queues waits for all of them so. */
  9: bool peek
}

/** Identifies a job to `settle`. Send it back unchanged. */
struct Ticket {
  1: i64 lease
  2: i32 source
  3: i64 position
}

struct Job {
  1: Ticket ticket
  /** Where the message is in the queue's topic, even if it has been redriven. */
  2: i32 partition
  3: i64 offset
  4: i64 append_time
  5: Message message
  /** From 1. */
  6: i32 attempt
}

struct Leased {
  /** It may be unset if there are no jobs. Its `lease_ms` and `job_timeout_ms` hold for these jobs. */
  1: optional Queue queue
  2: list<Job> jobs
  /** The address of the broker that the queue's calls are forwarded to. */
  3: string coordinator
  /** With `peek`: the queue has jobs, though another worker may take them first. */
  4: bool has_jobs
}

enum Action {
  /** The job is done. */
  ACK = 1,
  /** The attempt has failed. If it was the last, the message is dead-lettered. */
  RETRY = 2,
  /** Dead-letter the message now. */
  REJECT = 3,
  /** Hand it back untried, which uses up no attempt. */
  RELEASE = 4,
  /** Keep it for another `lease_ms` from now. */
  EXTEND = 5,
}

struct Settlement {
  1: Ticket ticket
  2: Action action
  /** With RETRY and REJECT. The first 256 bytes are kept. */
  3: optional string reason
  /** With RETRY: how long to wait, in place of the queue's backoff. 0 is at once, and the most is 30 days. */
  4: optional i64 delay_ms
}

struct SettleRequest {
  1: string queue
  2: i64 queue_id
  3: list<Settlement> settlements
  /** As in ProduceRequest. */
  4: bool direct
}

struct SettleFailure {
  /** Which of the request's settlements, from 0. */
  1: i32 settlement
  2: QuireError error
}

enum JobState {
  LEASED = 1,
  /** It waits for a retry. */
  RETRYING = 2,
  /** It is being written to the dead-letter topic. */
  DYING = 3,
  /** It is a dead letter that has not been redriven. */
  DEAD = 4,
}

/** Names a job by its message's place in the queue's topic, even if it is a dead letter or has been redriven. */
struct JobId {
  1: i32 partition
  2: i64 offset
}

struct JobSummary {
  1: JobId id
  /** Its first 1,024 bytes. It is unset if the message has no key, or has been lost. */
  2: optional binary key
  3: JobState state
  /** How many attempts have failed, and why the last did, if that has been kept. */
  4: i32 failures
  5: string reason
  /** With LEASED, its worker, if that is known; with RETRYING, how long until the retry. */
  6: string worker
  7: i64 retry_in_ms
}

/** A place in the list of a queue's jobs. Send it back unchanged. */
struct JobCursor {
  1: i32 source
  2: i64 position
}

struct ListJobsRequest {
  1: string queue
  2: i64 queue_id
  /** If set, only jobs in this state, and only those with this key. */
  3: optional JobState state
  4: optional binary key
  /** Default 100, at most 1,000. */
  5: i32 limit
  /** The `following` of the previous page. */
  6: optional JobCursor start
}

struct JobPage {
  /** By partition and offset, and then the dead letters and redriven jobs, oldest first. */
  1: list<JobSummary> jobs
  /** Unset on the last page. A page that is short, or empty, need not be the last. */
  2: optional JobCursor following
}

enum JobAction {
  /** Make a job that waits for a retry due now. */
  RETRY = 1,
  /** Drop a job for good. If it is leased, its key goes on once its worker has answered or the lease has expired. */
  DISCARD = 2,
  /** Return a dead letter to the queue, with its attempts reset. */
  REDRIVE = 3,
}

/** A key of an ordered queue, and the message that holds up its later ones. */
struct BlockedKey {
  /** Its first 128 bytes. */
  1: binary key
  2: i32 partition
  3: i64 offset
  4: JobState state
  /** How many attempts have failed, and why the last did. */
  5: i32 failures
  6: string reason
  /** With LEASED, its worker, if that is known; with RETRYING, how long until the retry. */
  7: string worker
  8: i64 retry_in_ms
  /** How many of the key's later messages have been read, and wait. */
  9: i64 waiting
}

struct QueueDescription {
  1: Queue queue
  /** A broker's address. */
  2: string coordinator
  /** Messages that no worker has and that are not known to wait. It includes those not yet read. */
  3: i64 ready
  4: i64 leased
  /** Messages that wait for a retry, behind their key, or to be dead-lettered. */
  5: i64 waiting
  /** Dead letters that have not been redriven. */
  6: i64 dead
  /** How long ago the oldest message that is not done was stored; 0 if there is none. */
  7: i64 oldest_ms
  /** An upper bound on the messages that were lost, or removed for their topic's size, before they were done. */
  8: i64 skipped
  /** How many keys are blocked, and the 100 with most waiting. */
  9: i64 blocked_count
  10: list<BlockedKey> blocked
  /** Why nothing is being finished or the counts are short, in words; empty if all is well. */
  11: string note
  /** The job that has been leased longest, and for how long, if that is unusual for the queue. */
  12: optional JobSummary long_running
  13: i64 long_running_ms
}

// The cluster

struct NodeStatus {
  1: string id
  2: string address
  3: string version
  4: bool live
  /** Bookies only. */
  5: bool writable
  /** Metastore nodes only. */
  6: bool leader
  /** What an operator should know of the node, such as why it is read-only. */
  7: string note
  8: bool draining
  /** The highest cluster format that its release supports. */
  9: i32 format
}

struct ClusterStatus {
  /**
   * Every metastore voter is live and caught up, every partition is served and
   * every ledger has its replicas on live bookies: one node may be stopped.
   */
  1: bool healthy
  /** Why not, in words. */
  2: list<string> problems
  /** How many ledgers lack a replica. */
  3: i64 under_replicated
  4: list<NodeStatus> brokers
  5: list<NodeStatus> bookies
  6: list<NodeStatus> metastore
  /** The cluster's format. It rises by itself once every node supports the next. */
  7: i32 format
}

enum Role {
  BROKER = 1,
  BOOKIE = 2,
  METASTORE = 3,
}

/** How far the emptying of a node has got. */
struct Drain {
  1: Role role
  2: string id
  3: string address
  /** The node may be stopped for good. */
  4: bool done
  /** The partitions that a broker still owns, or the ledgers that a bookie still holds. */
  5: i64 remaining
  6: i64 remaining_bytes
  /** Why it is not advancing, if it is not. */
  7: string note
  /** The node is not being drained: this call, or a later one, has cancelled that. */
  8: bool cancelled
}

/** An upper bound on the messages of a partition that only a dead node holds. */
struct Loss {
  1: string topic
  2: i32 partition
  3: i64 first_offset
  4: i64 next_offset
}

struct Forgetting {
  1: Role role
  2: string id
  3: string address
  4: list<Loss> losses
}

struct Backup {
  /** The contents of a backup file: metadata, and no messages. */
  1: binary data
  /** The metastore could not be reached, so this is what the broker last knew. */
  2: bool out_of_touch
  /** Unless this is zero, `data` is only a part of the file. See Paged.backup. */
  3: i64 continuation
}

/** Selects part of a list of topics, groups or queues. Names are ordered by their bytes. */
struct ListPage {
  /** Only names after this one, which need not exist. Give the last name of the previous page. */
  1: string start_after
  /** The most that are returned, or zero for all. Only the last page has fewer. */
  2: i32 limit
  /** Only names that begin with this. */
  3: string prefix
}

// Tokens

/**
 * What the bearer of a secret may do. A right covers the topics, groups and queues
 * that have one of its exact names, or whose names begin with one of its prefixes.
 * A token has 1 to 100 names and prefixes in all. Admin includes the other two rights.
 */
struct Token {
  /** The rules for a topic's name apply. No two tokens that are in force share a name. */
  1: string name
  /** Never reused. Later tokens have greater ones. */
  2: i64 id
  /** Prefixes, without a "*": "orders" covers "orders-eu" too, and "" covers everything. */
  3: list<string> produce
  4: list<string> consume
  5: list<string> admin
  /**
   * Bytes a second at each broker: at least 1,024, or 0 for no limit. Over its rate,
   * a write waits, and with `produce` so does the rest of its connection. A read
   * waits too, and comes back empty if its `wait_ms`, or half a second, is not enough.
   */
  6: i64 produce_rate
  7: i64 consume_rate
  8: bool revoked
  /** Exact names. They need cluster format 2. */
  9: list<string> produce_names
  10: list<string> consume_names
  11: list<string> admin_names
}

service Broker {
  /**
   * Makes the connection's later calls those of a token's bearer, whether or not
   * the secret is accepted. A broker without TLS accepts any.
   */
  void authenticate(1: string token) throws (1: QuireError error)

  /** Returns the index for a Call. It is 0 until the cluster has format 2. Any token may call it. */
  i64 changeIndex() throws (1: QuireError error)

  /** Returns the topic with its defaults filled in. */
  Topic createTopic(1: CreateTopicRequest request) throws (1: QuireError error)

  /**
   * Deletes a topic, its messages and its queues, unless it holds a queue's dead letters. With
   * `topic_id`, a repeat succeeds.
   */
  void deleteTopic(1: string topic, 2: i64 topic_id) throws (1: QuireError error)

  /**
   * Drops the messages below an offset in each partition given, and returns those partitions' starts. An offset past a
   * partition's end is OFFSET_OUT_OF_RANGE, and nothing is dropped. A repeat, however late, drops nothing more.
   */
  list<PartitionOffset> truncateTopic(1: string topic, 2: i64 topic_id, 3: list<PartitionOffset> before) throws (1: QuireError error)

  /**
   * Has a compacted topic compacted now, at least up to an offset in each partition given. It waits half a second,
   * and returns whether that is done. Repeat it until it is. It is INVALID if a queue has yet to finish those messages.
   */
  bool compactTopic(1: string topic, 2: i64 topic_id, 3: list<PartitionOffset> before) throws (1: QuireError error)

  /** Changes a live topic's settings. New replicas and retention apply to stored messages too. */
  Topic alterTopic(1: AlterTopicRequest request) throws (1: QuireError error)

  /**
   * Sets how many partitions take writes. It moves no data. It returns once every
   * partition has changed over; while an earlier resize has not, the error is UNAVAILABLE.
   */
  Topic resizeTopic(1: string topic, 2: i64 topic_id, 3: i32 partitions) throws (1: QuireError error)

  /** In order of name. */
  list<Topic> listTopics() throws (1: QuireError error)

  TopicDescription describeTopic(1: string topic) throws (1: QuireError error)

  /** Stores plain messages. There is one receipt for each, in order. */
  list<Receipt> send(1: SendRequest request) throws (1: QuireError error)

  /**
   * Reads plain messages. Only acknowledged messages are ever read. Positions
   * with nothing to report are left out.
   */
  list<Received> receive(1: FetchRequest request) throws (1: QuireError error)

  /** Finds offsets. There is one answer for each query, in order. */
  list<Offsets> seek(1: SeekRequest request) throws (1: QuireError error)

  /** Issues a producer id that is greater than `floor` and was never issued before. */
  i64 issueProducer(1: i64 floor) throws (1: QuireError error)

  /** Says who owns each partition, as far as this broker knows. */
  Route route(1: string topic, 2: i64 topic_id) throws (1: QuireError error)

  /** Stores batches. There is one receipt for each, in order, with its first offset. */
  list<Receipt> produce(1: ProduceRequest request) throws (1: QuireError error)

  /** Reads batches. Only acknowledged messages are ever read. */
  FetchResponse fetch(1: FetchRequest request) throws (1: QuireError error)

  /** Takes a transactional id. The producer that had it is fenced, and its open transaction is aborted. */
  Transactor initTransactor(1: InitTransactorRequest request) throws (1: QuireError error)

  /**
   * Commits or aborts a transaction, and says how it ended. If it has ended already, that outcome stands and is
   * returned, until a later transaction of the id has committed. So repeat the call to resolve an unknown outcome. It
   * never ends a later transaction, however late it arrives.
   */
  TransactionOutcome endTransaction(1: EndTransactionRequest request) throws (1: QuireError error)

  /** Joins a group or stays in it. After NOT_OWNER or UNAVAILABLE, carry on and call again. */
  Assignment heartbeat(1: Heartbeat heartbeat) throws (1: QuireError error)

  /**
   * Answers a PlanRequest, giving each of its partitions to one member that
   * subscribes to the topic. A plan that does not is INVALID, and the coordinator
   * makes its own. One for a request that has been overtaken is ignored.
   */
  void submitPlan(1: string group, 2: i64 request, 3: list<Share> shares, 4: bool direct) throws (1: QuireError error)

  /**
   * Moves cursors forward. There is one result for each commit, in order, and one
   * without an error is in the metastore. Repeating a commit is safe.
   */
  list<CommitOutcome> commit(1: string group, 2: list<Commit> commits) throws (1: QuireError error)

  /** Gives up all of a member's partitions at once. Commit first. A repeat succeeds. */
  void leaveGroup(1: string group, 2: string member, 3: i64 token) throws (1: QuireError error)

  /**
   * Moves cursors of one topic, forwards or back, together. The group is created if
   * it is missing. Partitions that are held are granted again, from the new offsets.
   */
  void seekGroup(1: string group, 2: string topic, 3: i64 topic_id, 4: list<CursorMove> moves) throws (1: QuireError error)

  /** In order of name. */
  list<GroupSummary> listGroups() throws (1: QuireError error)

  GroupDescription describeGroup(1: string group, 2: bool direct) throws (1: QuireError error)

  /** Deletes a group that has no members, and its cursors. */
  void deleteGroup(1: string group) throws (1: QuireError error)

  /** Deletes a group's cursors in one topic. While a member subscribes to that, the error is GROUP_IN_USE. */
  void deleteCursors(1: string group, 2: string topic, 3: i64 topic_id) throws (1: QuireError error)

  /**
   * Makes a queue, and returns it with its defaults filled in. `token` is as in CreateTopicRequest.
   */
  Queue createQueue(1: string name, 2: QueueSettings settings, 3: i64 token) throws (1: QuireError error)

  /** Deletes a queue, and leaves its topic and its dead letters. With `queue_id`, a repeat succeeds. */
  void deleteQueue(1: string queue, 2: i64 queue_id) throws (1: QuireError error)

  /** In order of name. */
  list<Queue> listQueues() throws (1: QuireError error)

  QueueDescription describeQueue(1: string queue, 2: bool direct) throws (1: QuireError error)

  /** Returns the dead letters to this queue alone, with their attempts reset, and says how many. */
  i64 redriveQueue(1: string queue, 2: i64 queue_id) throws (1: QuireError error)

  /**
   * Changes a queue's lease, attempts, backoffs or job timeout. Zero leaves a setting as it is. Jobs that are leased
   * keep their lease time and timeout, and those that wait for a retry keep its time.
   */
  Queue alterQueue(1: string queue, 2: i64 queue_id, 3: QueueSettings settings) throws (1: QuireError error)

  /** Stops a queue from leasing jobs, or lets it go on. Workers finish the jobs that they have. */
  void pauseQueue(1: string queue, 2: i64 queue_id, 3: bool paused) throws (1: QuireError error)

  /** Returns the end of each partition of a queue's topic, for `purgeQueue`. */
  list<i64> queueEnds(1: string queue, 2: i64 queue_id) throws (1: QuireError error)

  /**
   * Drops every job below `ends`, and every redriven one, unless it is dead or DYING. Without `ends` it drops all that
   * the queue has when the call arrives, so give them if a late or repeated call must spare later messages.
   */
  void purgeQueue(1: string queue, 2: i64 queue_id, 3: list<i64> ends) throws (1: QuireError error)

  /** Lists the jobs that are leased, wait for a retry, or are dead. */
  JobPage listJobs(1: ListJobsRequest request) throws (1: QuireError error)

  /** Changes 1 to 1,000 jobs, or none of them. */
  void changeJobs(1: string queue, 2: i64 queue_id, 3: JobAction action, 4: list<JobId> jobs) throws (1: QuireError error)

  /** Leases jobs. After NOT_OWNER or UNAVAILABLE, call again. */
  Leased lease(1: LeaseRequest request) throws (1: QuireError error)

  /**
   * Reports the outcomes of jobs, and returns the settlements that failed. The others are in the
   * metastore. A repeat of one that succeeded succeeds again and changes nothing, even after a failover,
   * as long as the queue remembers it: see "Answers that are sent twice" in docs/tasks/queues.md.
   */
  list<SettleFailure> settle(1: SettleRequest request) throws (1: QuireError error)

  /** Answers even while the metastore is down, from what the broker last knew. */
  ClusterStatus clusterStatus() throws (1: QuireError error)

  /** Moves a partition to the broker at an address, and returns once that serves it. */
  void movePartition(1: string topic, 2: i64 topic_id, 3: i32 partition, 4: string broker) throws (1: QuireError error)

  /**
   * Starts to empty a node, or stops doing so, and says how far it has got. Call
   * it until it is done. `node` is an address or an id. If the cluster cannot do
   * without the node, the error is INVALID or NOT_ENOUGH_BOOKIES and says why.
   */
  Drain drainNode(1: string node, 2: bool cancel) throws (1: QuireError error)

  /**
   * Lists what would be lost with a dead node. With `confirm` it also declares the
   * node gone for ever, and those messages become gaps. Confirm by id, so that a
   * repeat is safe.
   */
  Forgetting forgetNode(1: string node, 2: bool confirm) throws (1: QuireError error)

  /**
   * Returns the metadata, for `quire serve metastore --restore`. The reply may pass the frame
   * limit. While the broker is giving four other backups, the error is UNAVAILABLE.
   */
  Backup backup() throws (1: QuireError error)

  /**
   * Makes a token for a secret that the caller has drawn at random, and of which
   * it sends only the 32 bytes of the SHA-256. `id` and `revoked` are ignored. A
   * repeat succeeds.
   */
  Token createToken(1: Token token, 2: binary hash) throws (1: QuireError error)

  /** In order of name, then of id, with those revoked. It needs the metastore. */
  list<Token> listTokens() throws (1: QuireError error)

  /**
   * Revokes the latest token of a name, or the one that `id` pins, and returns once
   * every live broker refuses it. A repeat succeeds.
   */
  void revokeToken(1: string name, 2: i64 id) throws (1: QuireError error)
}

/**
 * The calls of Broker that change something, each with a Call as one more argument. On the
 * wire they are the same calls, so both services' clients can take turns on a connection.
 *
 * Without a Call, the broker makes one when the request reaches it. That guards against
 * delays inside the cluster, but not against those on the way to it, or against a retry.
 * What would be STALE_CALL is then UNAVAILABLE.
 */
service Admin {
  Topic createTopic(1: CreateTopicRequest request, 15: Call call) throws (1: QuireError error)
  void deleteTopic(1: string topic, 2: i64 topic_id, 15: Call call) throws (1: QuireError error)
  Topic alterTopic(1: AlterTopicRequest request, 15: Call call) throws (1: QuireError error)
  /** Only with `force` does it remove partitions of a topic that Kafka clients have used. They cannot read those. */
  Topic resizeTopic(1: string topic, 2: i64 topic_id, 3: i32 partitions, 4: bool force, 15: Call call) throws (1: QuireError error)

  void leaveGroup(1: string group, 2: string member, 3: i64 token, 15: Call call) throws (1: QuireError error)
  void seekGroup(1: string group, 2: string topic, 3: i64 topic_id, 4: list<CursorMove> moves, 15: Call call) throws (1: QuireError error)
  void deleteGroup(1: string group, 15: Call call) throws (1: QuireError error)
  void deleteCursors(1: string group, 2: string topic, 3: i64 topic_id, 15: Call call) throws (1: QuireError error)

  Queue createQueue(1: string name, 2: QueueSettings settings, 3: i64 token, 15: Call call) throws (1: QuireError error)
  void deleteQueue(1: string queue, 2: i64 queue_id, 15: Call call) throws (1: QuireError error)
  i64 redriveQueue(1: string queue, 2: i64 queue_id, 15: Call call) throws (1: QuireError error)
  Queue alterQueue(1: string queue, 2: i64 queue_id, 3: QueueSettings settings, 15: Call call) throws (1: QuireError error)
  void pauseQueue(1: string queue, 2: i64 queue_id, 3: bool paused, 15: Call call) throws (1: QuireError error)
  void purgeQueue(1: string queue, 2: i64 queue_id, 3: list<i64> ends, 15: Call call) throws (1: QuireError error)
  void changeJobs(1: string queue, 2: i64 queue_id, 3: JobAction action, 4: list<JobId> jobs, 15: Call call) throws (1: QuireError error)

  void movePartition(1: string topic, 2: i64 topic_id, 3: i32 partition, 4: string broker, 15: Call call) throws (1: QuireError error)
  /** Repeat it with the same Call to follow the drain, without starting it again if it has been cancelled. */
  Drain drainNode(1: string node, 2: bool cancel, 15: Call call) throws (1: QuireError error)
  Forgetting forgetNode(1: string node, 2: bool confirm, 15: Call call) throws (1: QuireError error)

  Token createToken(1: Token token, 2: binary hash, 15: Call call) throws (1: QuireError error)
  void revokeToken(1: string name, 2: i64 id, 15: Call call) throws (1: QuireError error)
}

/**
 * The calls of Broker whose replies grow with the cluster, each with arguments that ask for
 * a part. On the wire they are the same calls, as with Admin. A broker of an earlier release
 * ignores the arguments, and returns everything.
 *
 * The pages of a list are not a snapshot: what is created or deleted meanwhile may be listed
 * or not, and every other name is listed once. Any broker can give any page.
 */
service Paged {
  list<Topic> listTopics(1: ListPage page) throws (1: QuireError error)
  list<GroupSummary> listGroups(1: ListPage page) throws (1: QuireError error)
  list<Queue> listQueues(1: ListPage page) throws (1: QuireError error)

  /**
   * With `in_parts`, returns the first 2 MiB of a backup. Until a reply's `continuation` is
   * zero, pass it to the same broker within 30 s for the next part. The parts are of one
   * moment, and joined in order they are the file. A continuation works once, and is then
   * UNAVAILABLE, so after any error start again from zero.
   */
  Backup backup(1: bool in_parts, 2: i64 continuation) throws (1: QuireError error)
}
