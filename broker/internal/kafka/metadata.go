package kafka

// This file shows the cluster in Kafka's terms. Brokers that advertise one address are one Kafka broker. A partition's
// owner is its leader and its only replica, since no broker holds any data.

import (
	"cmp"
	"context"
	"encoding/binary"
	"hash/fnv"
	"maps"
	"net"
	"slices"
	"strconv"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// A cluster is the live brokers at one moment.
type cluster struct {
	id string
	// self is this broker's Kafka id, and ids has that of each live broker.
	self int32
	ids  map[string]int32
	// brokers is in order of id.
	brokers []kmsg.MetadataResponseBroker
}

func (a *Adapter) cluster() cluster {
	c := cluster{ids: make(map[string]int32)}
	addresses := make(map[int32]string)
	a.Mirror.View(func(s *meta.State) {
		c.id = s.Cluster().ID
		for _, n := range s.Nodes(metaapi.Role_BROKER) {
			if n.KafkaID != 0 && (n.Live || n.ID == a.Broker) {
				c.ids[n.ID], addresses[n.KafkaID] = n.KafkaID, n.KafkaAddress
			}
		}
	})
	c.self = c.ids[a.Broker]
	for _, id := range slices.Sorted(maps.Keys(addresses)) {
		// A broker checks its address when it starts.
		host, port, _ := net.SplitHostPort(addresses[id])
		number, _ := strconv.Atoi(port)
		c.brokers = append(c.brokers, kmsg.MetadataResponseBroker{NodeID: id, Host: host, Port: int32(number)})
	}
	return c
}

// servedBy returns the Kafka broker to ask for what a broker is in charge of. If that broker is not live, it returns
// this one. A request here then hastens the choice of another.
func (c cluster) servedBy(broker string) int32 { return cmp.Or(c.ids[broker], c.self) }

// controller returns the broker that clients send their changes to. Any could take them.
func (c cluster) controller() int32 {
	if len(c.brokers) == 0 {
		return -1
	}
	return c.brokers[0].NodeID
}

// awaitID reports whether this broker has a Kafka id. A broker that is starting waits for its id, because franz-go
// takes a connection that ends at its first request for a lack of SASL, and fails every record that it holds. It does
// not wait while an old node keeps the cluster at format 1.
func (a *Adapter) awaitID(ctx context.Context) (has bool) {
	decided := func(s *meta.State) bool {
		self := s.Node(a.Broker)
		has = self != nil && self.KafkaID != 0
		return has || len(s.NodesBelowFormat(2)) > 0
	}
	if a.Mirror.View(func(s *meta.State) { decided(s) }); !has {
		ctx, cancel := context.WithTimeout(ctx, limits.LongPoll)
		defer cancel()
		rpcserver.Park(ctx, func() { _ = a.Mirror.Await(ctx, decided) })
	}
	return has
}

// forwards reports whether this broker shares its address. Its clients then cannot choose whom they reach, so it must
// forward what it does not own. Any other broker refuses that, and its client finds the leader.
func (a *Adapter) forwards() (shares bool) {
	a.Mirror.View(func(s *meta.State) {
		self := s.Node(a.Broker)
		shares = self != nil && slices.ContainsFunc(s.Nodes(metaapi.Role_BROKER), func(n *metaapi.Node) bool {
			return n != self && n.Live && n.KafkaID == self.KafkaID
		})
	})
	return shares
}

// uuidOf returns a topic's UUID, which is a hash of the cluster's id followed by the topic's own.
func (a *Adapter) uuidOf(topic int64) [16]byte {
	hash := fnv.New64a()
	a.Mirror.View(func(s *meta.State) { hash.Write([]byte(s.Cluster().ID)) })
	return [16]byte(binary.BigEndian.AppendUint64(hash.Sum(nil), uint64(topic)))
}

// nameOf returns the name of the topic with a UUID, or "" if there is none that the caller may see.
func (c *call) nameOf(ctx context.Context, uuid [16]byte) string {
	if id := idIn(uuid); c.uuidOf(id) == uuid {
		return c.lookup.NameOf(ctx, id)
	}
	return ""
}

func idIn(uuid [16]byte) int64 { return int64(binary.BigEndian.Uint64(uuid[8:])) }

func (c *call) metadata(ctx context.Context, r *kmsg.MetadataRequest, out *kmsg.MetadataResponse) error {
	if r.Topics == nil || r.Version == 0 && len(r.Topics) == 0 {
		topics, err := c.Guard.ListTopics(ctx, nil)
		if err != nil {
			return err
		}
		for _, t := range topics {
			out.Topics = append(out.Topics, c.topicMetadata(t.Name, t.ID, t.Settings.Partitions))
		}
	}
	seen := make(map[string]bool)
	for _, wanted := range r.Topics {
		name := valueOf(wanted.Topic)
		if wanted.TopicID != [16]byte{} {
			if name = c.nameOf(ctx, wanted.TopicID); name == "" {
				unknown := kmsg.NewMetadataResponseTopic()
				unknown.ErrorCode, unknown.TopicID = unknownTopicID, wanted.TopicID
				out.Topics = append(out.Topics, unknown)
				continue
			}
		}
		if !seen[name] {
			seen[name] = true
			out.Topics = append(out.Topics, c.findMetadata(ctx, name, r.Version < 4 || r.AllowAutoTopicCreation))
		}
	}
	cluster := c.cluster()
	out.Brokers, out.ClusterID, out.ControllerID = cluster.brokers, &cluster.id, cluster.controller()
	for _, t := range out.Topics {
		c.fillLeaders(cluster, idIn(t.TopicID), t.Partitions)
	}
	return nil
}

func (c *call) findMetadata(ctx context.Context, name string, mayCreate bool) kmsg.MetadataResponseTopic {
	topic, err := c.lookup.ToSee(ctx, name)
	refused := forMetadata.of(err)
	if fault.Is(err, fault.TopicNotFound) && mayCreate && c.AutoCreateTopics {
		_, createErr := c.Guard.CreateTopic(ctx, &brokerapi.CreateTopicRequest{Name: name})
		// If another client has just made the topic, it is found all the same.
		topic, err = c.lookup.ToSee(ctx, name)
		refused = cmp.Or(forMetadata.of(createErr), forMetadata.of(err))
	}
	if err == nil {
		return c.topicMetadata(name, topic.ID, topic.Partitions)
	}
	missing := kmsg.NewMetadataResponseTopic()
	missing.Topic, missing.ErrorCode = &name, refused.code
	return missing
}

// topicMetadata describes a topic, but leaves its partitions blank.
func (c *call) topicMetadata(name string, id int64, partitions int32) kmsg.MetadataResponseTopic {
	t := kmsg.NewMetadataResponseTopic()
	t.Topic, t.TopicID, t.Partitions = &name, c.uuidOf(id), make([]kmsg.MetadataResponseTopicPartition, partitions)
	return t
}

func (c *call) fillLeaders(cluster cluster, topic int64, partitions []kmsg.MetadataResponseTopicPartition) {
	leaders := c.leaders(cluster, topic, len(partitions))
	for i := range partitions {
		only := leaders[i : i+1]
		// An epoch would make clients look for a truncated log, which a change of owner never leaves.
		partitions[i] = kmsg.MetadataResponseTopicPartition{
			Partition: int32(i), Leader: leaders[i], LeaderEpoch: -1, Replicas: only, ISR: only,
		}
	}
}

// leaders returns the leaders of a topic's first partitions.
func (c *call) leaders(cluster cluster, topic int64, count int) []int32 {
	var partitions []*metaapi.Partition
	c.Mirror.View(func(s *meta.State) { partitions = s.PartitionsOf(topic) })
	leaders := slices.Repeat([]int32{cluster.self}, count)
	// The topic may have been deleted since it was found.
	for i, p := range partitions[:min(count, len(partitions))] {
		leaders[i] = cluster.servedBy(p.Owner)
	}
	return leaders
}

func (c *call) describeCluster(
	_ context.Context, _ *kmsg.DescribeClusterRequest, out *kmsg.DescribeClusterResponse,
) error {
	cluster := c.cluster()
	out.ClusterID, out.ControllerID = cluster.id, cluster.controller()
	for _, b := range cluster.brokers {
		out.Brokers = append(out.Brokers, kmsg.DescribeClusterResponseBroker{NodeID: b.NodeID, Host: b.Host, Port: b.Port})
	}
	return nil
}

// logDir names the one log directory that each broker reports. It holds the partitions that the broker leads.
const logDir = "/bookies"

func (c *call) describeLogDirs(
	ctx context.Context, r *kmsg.DescribeLogDirsRequest, out *kmsg.DescribeLogDirsResponse,
) error {
	topics, err := c.Guard.ListTopics(ctx, nil)
	if err != nil {
		return err
	}
	wanted := make(map[topicPartition]bool)
	for _, t := range r.Topics {
		for _, p := range t.Partitions {
			wanted[topicPartition{t.Topic, p}] = true
		}
	}
	cluster, dir := c.cluster(), kmsg.NewDescribeLogDirsResponseDir()
	dir.Dir = logDir
	for _, t := range topics {
		request := &brokerapi.SeekRequest{Unconfirmed: true}
		for i, leader := range c.leaders(cluster, t.ID, int(t.Settings.Partitions)) {
			if leader == cluster.self && (r.Topics == nil || wanted[topicPartition{t.Name, int32(i)}]) {
				request.Queries = append(request.Queries, &brokerapi.SeekQuery{Topic: t.Name, TopicID: t.ID, Partition: int32(i)})
			}
		}
		found, err := c.Guard.Seek(ctx, request)
		if err != nil {
			return err
		}
		sizes := kmsg.DescribeLogDirsResponseDirTopic{Topic: t.Name}
		for i, offsets := range found {
			if offsets.Error == nil {
				sizes.Partitions = append(sizes.Partitions, kmsg.DescribeLogDirsResponseDirTopicPartition{
					Partition: request.Queries[i].Partition, Size: offsets.StoredBytes,
				})
			}
		}
		if len(sizes.Partitions) > 0 {
			dir.Topics = append(dir.Topics, sizes)
		}
	}
	out.Dirs = append(out.Dirs, dir)
	return nil
}

type topicPartition struct {
	topic     string
	partition int32
}
