package kafka

import (
	"context"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/internal/limits"
)

// An api is one kind of request that the broker serves.
type api struct {
	minVersion, maxVersion int16
	serve                  handler
	layout                 []field
	// bulky is set if a response may be far larger than its request.
	bulky bool
	// waits is set if a request may wait for as long as other clients take.
	waits bool
	// fewElements is set if each element of a request may cost much, such as a Raft entry or a page of response.
	fewElements  bool
	needsNoToken bool
}

func (a api) maxElements() int {
	if a.fewElements {
		return limits.KafkaAdminElements
	}
	return limits.FrameElements
}

// apis is all that the broker advertises. Clients choose what to use by it, so it must have nothing that does not work.
//
// The old versions of Produce are an exception. They carry message formats that are refused, but librdkafka does not
// compress unless it sees them.
var apis map[kmsg.Key]api

// The table is filled in here because the handler of ApiVersions refers to it.
func init() {
	apis = map[kmsg.Key]api{
		kmsg.ApiVersions: {
			maxVersion: 4, serve: respond((*call).apiVersions), needsNoToken: true, fewElements: true,
			layout: []field{str.since(3), str.since(3)},
		},
		kmsg.SASLHandshake: {
			maxVersion: 1, serve: respond((*call).saslHandshake), needsNoToken: true,
			layout: []field{str},
		},
		kmsg.SASLAuthenticate: {
			maxVersion: 2, serve: respond((*call).saslAuthenticate), needsNoToken: true, fewElements: true,
			layout: []field{data},
		},
		kmsg.Metadata: {
			maxVersion: 12, serve: respond((*call).metadata), bulky: true,
			layout: []field{structs(uuid.since(10), str), i8.since(4), i8.since(8).until(10), i8.since(8)},
		},
		kmsg.DescribeCluster: {
			maxVersion: 0, serve: respond((*call).describeCluster),
			layout: []field{i8},
		},
		kmsg.DescribeLogDirs: {
			maxVersion: 4, serve: respond((*call).describeLogDirs), bulky: true,
			layout: []field{structs(str, listOf(i32))},
		},

		kmsg.InitProducerID: {
			maxVersion: 4, serve: respond((*call).initProducerID),
			layout: []field{str, i32, i64.since(3), i16.since(3)},
		},
		kmsg.Produce: {
			maxVersion: 12, serve: respond((*call).produce),
			layout: []field{str.since(3), i16, i32, structs(str, structs(i32, data))},
		},
		kmsg.Fetch: {
			minVersion: 4, maxVersion: 13, serve: (*call).fetch, bulky: true,
			layout: []field{
				i32, i32, i32, i32, i8, i32.since(7), i32.since(7),
				structs(str.until(12), uuid.since(13), structs(i32, i32.since(9), i64, i32.since(12), i64.since(5), i32)),
				structs(str.until(12), uuid.since(13), listOf(i32)).since(7), str.since(11),
			},
		},
		kmsg.ListOffsets: {
			maxVersion: 6, serve: respond((*call).listOffsets),
			layout: []field{i32, i8.since(2), structs(str, structs(i32, i32.since(4), i64, i32.until(0)))},
		},

		kmsg.AddPartitionsToTxn: {
			// Later versions are for brokers.
			maxVersion: 3, serve: respond((*call).addPartitionsToTxn),
			layout: []field{str, i64, i16, structs(str, listOf(i32))},
		},
		kmsg.AddOffsetsToTxn: {
			maxVersion: 4, serve: respond((*call).addOffsetsToTxn),
			layout: []field{str, i64, i16, str},
		},
		kmsg.TxnOffsetCommit: {
			maxVersion: 5, serve: respond((*call).txnOffsetCommit),
			layout: []field{
				str, str, i64, i16, i32.since(3), str.since(3), str.since(3),
				structs(str, structs(i32, i64, i32.since(2), str)),
			},
		},
		kmsg.EndTxn: {
			maxVersion: 5, serve: respond((*call).endTxn),
			layout: []field{str, i64, i16, i8},
		},
		kmsg.ListTransactions: {
			maxVersion: 1, serve: respond((*call).listTransactions), bulky: true, fewElements: true,
			layout: []field{listOf(str), listOf(i64), i64.since(1)},
		},
		kmsg.DescribeTransactions: {
			maxVersion: 0, serve: respond((*call).describeTransactions), bulky: true, fewElements: true,
			layout: []field{listOf(str)},
		},

		kmsg.FindCoordinator: {
			maxVersion: 4, serve: respond((*call).findCoordinator), fewElements: true,
			layout: []field{str.until(3), i8.since(1), listOf(str).since(4)},
		},
		kmsg.JoinGroup: {
			maxVersion: 9, serve: respond((*call).joinGroup), bulky: true, waits: true, fewElements: true,
			layout: []field{str, i32, i32.since(1), str, str.since(5), str, structs(str, data), str.since(8)},
		},
		kmsg.SyncGroup: {
			maxVersion: 5, serve: respond((*call).syncGroup), bulky: true, waits: true, fewElements: true,
			layout: []field{str, i32, str, str.since(3), str.since(5), str.since(5), structs(str, data)},
		},
		kmsg.Heartbeat: {
			maxVersion: 4, serve: respond((*call).heartbeat),
			layout: []field{str, i32, str, str.since(3)},
		},
		kmsg.LeaveGroup: {
			maxVersion: 5, serve: respond((*call).leaveGroup), fewElements: true,
			layout: []field{str, str.until(2), structs(str, str, str.since(5)).since(3)},
		},
		kmsg.ListGroups: {
			maxVersion: 4, serve: respond((*call).listGroups), bulky: true, fewElements: true,
			layout: []field{listOf(str).since(4)},
		},
		kmsg.DescribeGroups: {
			maxVersion: 5, serve: respond((*call).describeGroups), bulky: true, fewElements: true,
			layout: []field{listOf(str), i8.since(3)},
		},
		kmsg.DeleteGroups: {
			maxVersion: 2, serve: respond((*call).deleteGroups), fewElements: true,
			layout: []field{listOf(str)},
		},
		kmsg.OffsetCommit: {
			maxVersion: 8, serve: respond((*call).offsetCommit),
			layout: []field{
				str, i32.since(1), str.since(1), str.since(7), i64.since(2).until(4),
				structs(str, structs(i32, i64, i64.since(1).until(1), i32.since(6), str)),
			},
		},
		kmsg.OffsetFetch: {
			maxVersion: 8, serve: respond((*call).offsetFetch), bulky: true,
			layout: []field{
				str.until(7), structs(str, listOf(i32)).until(7), structs(str, structs(str, listOf(i32))).since(8), i8.since(7),
			},
		},
		kmsg.OffsetDelete: {
			maxVersion: 0, serve: respond((*call).offsetDelete),
			layout: []field{str, structs(str, structs(i32))},
		},

		kmsg.CreateTopics: {
			maxVersion: 7, serve: respond((*call).createTopics), bulky: true, fewElements: true,
			layout: []field{structs(str, i32, i16, structs(i32, listOf(i32)), structs(str, str)), i32, i8.since(1)},
		},
		kmsg.DeleteTopics: {
			maxVersion: 6, serve: respond((*call).deleteTopics), fewElements: true,
			layout: []field{listOf(str).until(5), structs(str, uuid).since(6), i32},
		},
		kmsg.DeleteRecords: {
			maxVersion: 2, serve: respond((*call).deleteRecords), fewElements: true,
			layout: []field{structs(str, structs(i32, i64)), i32},
		},
		kmsg.CreatePartitions: {
			maxVersion: 3, serve: respond((*call).createPartitions), fewElements: true,
			layout: []field{structs(str, i32, structs(listOf(i32))), i32, i8},
		},
		kmsg.DescribeConfigs: {
			maxVersion: 4, serve: respond((*call).describeConfigs), bulky: true, fewElements: true,
			layout: []field{structs(i8, str, listOf(str)), i8.since(1), i8.since(3)},
		},
		kmsg.AlterConfigs: {
			maxVersion: 2, serve: respond((*call).alterConfigs), fewElements: true,
			layout: []field{structs(i8, str, structs(str, str)), i8},
		},
		kmsg.IncrementalAlterConfigs: {
			maxVersion: 1, serve: respond((*call).incrementalAlterConfigs), fewElements: true,
			layout: []field{structs(i8, str, structs(str, i8, str)), i8},
		},
	}
}

func (c *call) apiVersions(_ context.Context, _ *kmsg.ApiVersionsRequest, response *kmsg.ApiVersionsResponse) error {
	if c.version > apis[kmsg.ApiVersions].maxVersion {
		response.ErrorCode = unsupportedVersion
	}
	for _, key := range slices.Sorted(maps.Keys(apis)) {
		response.ApiKeys = append(response.ApiKeys, kmsg.ApiVersionsResponseApiKey{
			ApiKey: int16(key), MinVersion: apis[key].minVersion, MaxVersion: apis[key].maxVersion,
		})
	}
	response.SupportedFeatures = []kmsg.ApiVersionsResponseSupportedFeature{
		{Name: transactionFeature, MinVersion: transactionFeatureLevel, MaxVersion: transactionFeatureLevel},
	}
	response.FinalizedFeaturesEpoch = 1 // The features never change.
	response.FinalizedFeatures = []kmsg.ApiVersionsResponseFinalizedFeature{
		{Name: transactionFeature, MinVersionLevel: transactionFeatureLevel, MaxVersionLevel: transactionFeatureLevel},
	}
	return nil
}
