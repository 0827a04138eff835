/*
 * The calls of Kafka's classic consumer groups, free of Kafka's versions and
 * encodings. A broker passes them to the group's coordinator. This protocol is
 * internal to a cluster.
 */

namespace go classicapi

enum Kind {
  JOIN = 1,
  SYNC = 2,
  HEARTBEAT = 3,
  LEAVE = 4,
}

/** The values are Kafka's error codes. */
enum Code {
  NONE = 0,
  COORDINATOR_LOAD_IN_PROGRESS = 14,
  NOT_COORDINATOR = 16,
  ILLEGAL_GENERATION = 22,
  INCONSISTENT_GROUP_PROTOCOL = 23,
  INVALID_GROUP_ID = 24,
  UNKNOWN_MEMBER_ID = 25,
  INVALID_SESSION_TIMEOUT = 26,
  REBALANCE_IN_PROGRESS = 27,
  GROUP_AUTHORIZATION_FAILED = 30,
  INVALID_REQUEST = 42,
  MEMBER_ID_REQUIRED = 79,
  GROUP_MAX_SIZE_REACHED = 81,
  FENCED_INSTANCE_ID = 82,
}

/** A way to assign partitions that a member supports, with what it tells the leader for that. */
struct Protocol {
  1: string name
  2: binary metadata
}

/** In a join's answer, `data` is a member's metadata. In a sync, it is the member's assignment. */
struct MemberData {
  1: string member
  2: string instance
  3: binary data
}

struct Request {
  1: Kind kind
  2: string group
  /** Empty in a member's first join. */
  3: string member
  /** Empty unless the member is static. */
  4: string instance
  5: i32 generation

  /** These are for a join. A sync may name the type and the protocol, to have them checked. */
  6: string protocol_type
  7: list<Protocol> protocols
  8: string client_id
  9: string client_host
  10: i32 session_ms
  11: i32 rebalance_ms
  /** The client understands MEMBER_ID_REQUIRED. */
  12: bool takes_id_first
  /** The client understands `skip_assignment`. */
  13: bool can_skip_assignment

  /** The leader's sync has these. */
  14: list<MemberData> assignments
  /** Answer NOT_COORDINATOR instead of forwarding. */
  15: bool direct
}

struct Answer {
  1: Code code
  2: string member
  3: i32 generation
  4: string protocol_type
  5: string protocol
  6: string leader
  /** Only the leader's join gets these. */
  7: list<MemberData> members
  /** The leader has only taken its own place again, so the assignments stand. */
  8: bool skip_assignment
  9: binary assignment
}

service Classic {
  Answer callClassicGroup(1: Request request)
}
