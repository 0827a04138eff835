/*
 * What brokers, the controller and other bookies ask of a bookie. This protocol
 * is internal to a cluster.
 *
 * A bookie holds a prefix of each of its ledgers, and entries are opaque to it.
 * Every call names the bookie that it is meant for, by the id on its disk,
 * because an address may have passed to another bookie.
 */

namespace go bookieapi

enum Code {
  /** The call names another bookie. */
  WRONG_BOOKIE = 1,
  /** The bookie has restarted since the write set was chosen. */
  WRONG_RUN = 2,
  /** The ledger is fenced: a recovery or a copy has taken it over. */
  FENCED = 3,
  /** The entry is not the ledger's next. */
  OUT_OF_ORDER = 4,
  /** The ledger is no newer than one deleted in this run, or is of an earlier era. */
  BELOW_FLOOR = 5,
  /** The disk has failed a write or a sync, or is out of space. */
  READ_ONLY = 6,
  /** The entry is past the end of the bookie's copy. */
  NO_ENTRY = 7,
  /** The bookie held the entry, or may have, and cannot supply it. */
  DAMAGED = 8,
  /** None of a copy's sources supplied an entry. */
  NO_SOURCE = 9,
  /** The bookie is starting, stopping or offline, or its disk gave an error. It says nothing about the data. */
  UNAVAILABLE = 10,
  INVALID = 11,
}

exception BookieError {
  1: Code code
  2: string message
  /**
   * With DAMAGED, the next entry that the bookie may be able to supply, or 0 if
   * there is none. With NO_SOURCE, the entry that was not supplied.
   */
  3: i64 entry
  /** With UNAVAILABLE from a read, the disk itself gave the error. */
  200: bool disk_failed
}

struct Entry {
  1: i64 ledger
  /** Entries count from 0. */
  2: i64 id
  3: binary data
  /** Unless 0, the entry is confirmed once it is written, and synced within this time. */
  4: i32 sync_within_ms
}

struct AppendRequest {
  1: string bookie
  2: i64 run
  /** They may be of any number of ledgers. Those of one ledger are in order. */
  3: list<Entry> entries
}

struct Refusal {
  /** The index of the entry in the request. */
  1: i32 index
  2: BookieError error
}

struct FenceRequest {
  1: string bookie
  /** The run that the ledger's write set names. */
  2: i64 run
  3: i64 ledger
  /** The ledger's entries may have been confirmed before they were synced. */
  4: bool buffered
}

struct FenceAnswer {
  /** How many entries the bookie holds, synced and not known to be unreadable. */
  1: i64 length
  /** The bookie never confirmed an entry at or past `length`. */
  2: bool sure
  /**
   * The run that was named, or a later one, did not end cleanly. The bookie cannot
   * tell that from a disk that was put back to some moment of that run.
   */
  200: bool crashed
}

struct ReadRequest {
  1: string bookie
  2: i64 ledger
  /** Entries from `first` up to, not including, `limit`. */
  3: i64 first
  4: i64 limit
  /** The first entry is returned whatever its size. */
  5: i32 max_bytes
}

struct Source {
  1: string bookie
  2: string address
}

/** Entries from `first` up to, not including, `limit`. */
struct Range {
  1: i64 first
  2: i64 limit
}

struct CopyRequest {
  1: string bookie
  2: i64 ledger
  /** The stamp of this copy in the metastore. Only a later tombstone deletes it. */
  3: i64 stamp
  4: i64 length
  /** They are tried in order, for each entry that is needed. */
  5: list<Source> sources
  /** The entries that no bookie has. The copy goes on past them, and they stop counting as damage. */
  6: list<Range> lost
  /**
   * The copy is for a repair, not a recovery. The bookie reads back what it already
   * holds, keeps to its rate for repairs, and refuses while it is short of space.
   */
  7: bool repair
}

service Bookie {
  /**
   * Answers once every entry that it does not refuse is synced, or only written
   * if it is buffered. Appends and fences take effect in the order that they arrive on
   * a connection.
   */
  list<Refusal> append(1: AppendRequest request) throws (1: BookieError error)

  /**
   * Makes the bookie refuse every later append to the ledger, even one that it
   * has never seen, and answers once the earlier ones are synced.
   */
  FenceAnswer fence(1: FenceRequest request) throws (1: BookieError error)

  /** Returns those of the ledgers that have been fenced in this run. It changes nothing. */
  list<i64> probe(1: string bookie, 2: list<i64> ledgers) throws (1: BookieError error)

  /** Returns one or more consecutive confirmed entries. It fences nothing. */
  list<binary> read(1: ReadRequest request) throws (1: BookieError error)

  /**
   * Fences the ledger, fetches from the sources what the bookie lacks of its
   * first `length` entries or knows to be damaged, and answers once it holds
   * them all, synced. What an interrupted copy has fetched is kept.
   */
  void copy(1: CopyRequest request) throws (1: BookieError error)

  /**
   * Adds to the hashes of revoked tokens that the bookie keeps, and answers once
   * they are synced. Each has the same form as in the metastore. Bookies of format 1 lack this call and the next.
   */
  void keepRevoked(1: string bookie, 2: list<string> hashes) throws (1: BookieError error)

  /** Returns all of those hashes, or none if there are exactly `known` of them. */
  list<string> listRevoked(1: string bookie, 2: i64 known) throws (1: BookieError error)

  /**
   * Returns the first ids above `after` of the ledgers that the bookie holds from
   * before `era`, in order; none if there are no more. From then on it refuses
   * appends to the earlier eras. Bookies of format 1 lack this call.
   */
  list<i64> listLedgers(1: string bookie, 2: i64 era, 3: i64 after) throws (1: BookieError error)
}
